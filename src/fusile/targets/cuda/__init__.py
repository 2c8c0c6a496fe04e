"""This target compiles CUDA C++ with NVRTC, and launches it on a GPU through the driver API."""
