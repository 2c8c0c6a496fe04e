"""Compiles CUDA C++ with NVRTC, and launches it on a GPU."""
