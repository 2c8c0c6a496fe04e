"""Every change that Fusile makes to PyTorch. `mechanism.py` applies them, and each other file has one purpose."""
