"""The pass over a block's rows, by Numba, BLAS or NumPy."""
