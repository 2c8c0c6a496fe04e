"""The runtime turns a segment into kernel launches at the sizes of each call.

`runner.py` is the entry point. It specializes the segment (`specialization.py`), reuses a compiled kernel if one is
good enough (`reuse.py`), and otherwise compiles the best plan (`variant.py`). The other modules implement autotuning,
the `check` option, hand schedules and CUDA graphs.
"""
