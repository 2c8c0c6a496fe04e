"""The automatic schedulers. Each is a family of kernels for one shape of data, such as reductions along rows.

A scheduler says which fusions it can compute, estimates their time, and ranks plans for them. A plan holds every choice
for one kernel, and writes that kernel's schedule. To add a family, implement `scheduler.Scheduler` in a file or a
folder here, and list it in `registry.py`. `elementwise.py` is the simplest example.
"""
