"""Kernels that reduce along slower axes, such as the gradient of a bias."""
