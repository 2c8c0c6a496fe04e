"""Prints kernel IR as CUDA C++. The device code that kernels include lives here too."""
