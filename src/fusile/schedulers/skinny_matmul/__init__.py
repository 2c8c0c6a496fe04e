"""The scheduler for skinny matmuls, in which a few tokens [M, K] meet large weights [N, K], as in decoding.

Such a kernel is bound by reading the weights once, so it pays to fuse their dequantization as a prologue.
`scheduler.py` says which fusions it takes, `search.py` enumerates and costs the plans, and `plan.py` writes the
schedule of one. Large GEMMs belong to `schedulers/matmul/`.
"""
