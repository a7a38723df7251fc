"""Live recording. The only code that imports torch, and the only place for its private calls."""
