"""Kernel IR: the loops, buffers and statements of one kernel.

Lowering and the tile layer build it, and `codegen/` prints it.
"""
