"""Live recording. It reaches torch through `bindings` alone."""
