"""Rewrites of a whole fusion, before it is cut into segments."""
