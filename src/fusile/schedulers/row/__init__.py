"""Kernels that reduce along the fastest axis, such as softmax and layer norm."""
