"""Builders of composite ops in the tensor IR, which both frontends use."""
