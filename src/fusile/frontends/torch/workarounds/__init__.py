"""These modules keep eager's results in the cases where PyTorch's tracing would change them.

`dynamo_rewrites.py` fixes some patterns in Dynamo's graph, and `unsupported_patterns.py` finds those that must run in
eager. `input_guards.py` checks on each call what Dynamo's own guards leave out.
"""
