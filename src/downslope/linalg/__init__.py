"""The factor, its kernels and refinement. Knows nothing of names or files."""
