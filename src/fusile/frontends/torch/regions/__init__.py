"""This package compiles the regions that `torch.compiler.nested_compile_region` marks in Dynamo's graph.

Left as a higher-order op, a region would be one opaque call, and nothing in it would be fused. So `pieces.py` cuts the
graph around the calls of a repeated region, and `chain.py` compiles each distinct piece once and runs them in turn.
Any region that is left in a graph or in a piece is inlined by `inlining.py`.
"""
