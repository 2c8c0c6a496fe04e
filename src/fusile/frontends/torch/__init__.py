"""The `torch.compile` backend, which turns PyTorch's graphs into fusions."""
