"""This package holds all of Fusile's use of PyTorch's private API, so that a new release breaks one package at most."""
