"""This package translates a recorded definition into a fusion of the tensor IR."""
