"""The CUDA back end: fused kernels as CUDA C, launched through CuPy and replayed as graphs."""
