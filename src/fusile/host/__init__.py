"""The host IR is the program that the CPU runs for one call. It allocates, launches kernels and calls libraries.

`program.py` defines the nodes, and `passes.py` builds a program from a segmented fusion. `jit.py` compiles a program to
Python, `evaluator.py` interprets it, and `ordering.py` proves that its streams do not race.
"""
