"""This target compiles the same CUDA source with a C++ compiler, and runs it on the CPU under a sanitizer."""
