"""Prints kernel IR as CUDA C++. The device headers that kernels use are in `include/`."""
