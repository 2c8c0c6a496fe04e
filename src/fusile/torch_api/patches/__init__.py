"""This package holds every change that Fusile makes to PyTorch.

`mechanism.py` applies the patches in the other files.
"""
