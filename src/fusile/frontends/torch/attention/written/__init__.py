"""Finds attention that is written out as matmul, softmax and matmul in a traced graph, and writes it in the four ops.

`recognition.py` proves what a part of the graph computes, with `places.py` and `products.py`. `rewriting.py` edits it.
"""
