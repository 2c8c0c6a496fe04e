"""This package saves compiled functions, so that another process neither traces nor compiles them.

`function.py` has the saved form. `graph_cache.py` keeps it in the disk cache, and `ahead_of_time.py` in the files of
PyTorch's `aot_compile`.
"""
