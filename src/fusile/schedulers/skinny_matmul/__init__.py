"""Kernels for matmuls of a few tokens, which stream their weights once."""
