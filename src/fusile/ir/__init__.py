"""The tensor IR, which both frontends build and every later stage reads.

Start with `ops.py` (tensors and ops) and `fusion.py` (a program of them). `expr/` has the integer expressions of
sizes and indices, `functions.py` and `combiners.py` are the tables of elementwise functions and of reductions, and
`builder.py` appends ops. `interpret/` gives every op its meaning in PyTorch.
"""
