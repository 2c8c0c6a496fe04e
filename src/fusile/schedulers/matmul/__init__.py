"""Kernels for large matmuls, with their epilogues."""
