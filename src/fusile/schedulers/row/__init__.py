"""The scheduler for kernels that reduce along the fastest axis, such as softmax and layer norm.

`scheduler.py` says which fusions it takes, `search.py` enumerates and costs the plans, and `plan.py` writes the
schedule of one.
"""
