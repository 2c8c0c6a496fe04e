"""Applies the steps of a hand schedule."""
