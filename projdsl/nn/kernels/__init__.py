"""Numba kernels for CPUs, which compiled JAX programs call through the XLA foreign function interface."""
