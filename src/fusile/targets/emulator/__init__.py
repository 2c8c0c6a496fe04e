"""Runs CUDA source on the CPU, under a sanitizer."""
