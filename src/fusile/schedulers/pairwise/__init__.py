"""The scheduler for reductions over all pairs of rows of two operands, such as a matrix of distances.

In `(x[:, None] - c).pow(2).sum(-1)`, no operand is as large as the space. The kernel is bound by instructions and by
the L1 cache, and not by DRAM, so it is tiled like a matmul without tensor cores.
"""
