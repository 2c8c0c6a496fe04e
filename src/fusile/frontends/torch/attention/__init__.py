"""Writes attention in the four ops of `compose/attention.py`, however the user spelled it."""
