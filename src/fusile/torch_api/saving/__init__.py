"""This package has what Fusile needs of PyTorch to save a compiled function, and to load it in another process."""
