"""Holds the quantized layers, their formats, and the reading and writing of checkpoints. `fusile.nvfp4` is its API."""
