"""Interpreters that run the tensor IR in PyTorch, with no generated code.

`reference.py` defines what each op means. `bounds.py` evaluates a segment in interval arithmetic, so that the option
`check` can tell a kernel's legitimate rounding from a wrong result.
"""
