"""Keeps eager's results where PyTorch's tracing would change them."""
