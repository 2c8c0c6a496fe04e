"""The scheduler for kernels that reduce along slower axes, such as the gradient of a bias.

`scheduler.py` says which fusions it takes, `search.py` enumerates and costs the plans, and `plan.py` writes the
schedule of one.
"""
