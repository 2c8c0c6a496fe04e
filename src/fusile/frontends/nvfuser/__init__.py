"""Implements nvFuser's Python API on top of Fusile.

A user's calls pass through these packages in order. `api` holds the classes that the user sees, and `record` stores
each call as a step. For a set of inputs, `translate` replays the steps into the tensor IR, using the functions in
`ops`, and `schedule` replays a hand schedule. `execute` compiles, caches and runs the result.
"""
