"""Implements the `torch.compile` backend. `backend.py` is the entry point.

A function passes through these stages in order:

1. `workarounds` inspects Dynamo's graph, and rewrites or refuses what PyTorch would trace wrongly.
2. `capture.py` has AOTAutograd trace it to ATen graphs, with the decompositions in `decompose`.
3. `passes` rewrites those graphs, before and after they are partitioned into a forward and a backward graph.
4. `translate` turns each ATen graph into a fusion, which `fusile.pipeline` compiles.
"""
