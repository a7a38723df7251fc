"""Record CUDA (and ROCm) through the allocator's history: every thread, stream and device."""
