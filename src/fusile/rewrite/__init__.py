"""Rewrites of a whole fusion that run before it is cut into segments. `simplify.py` lists them in order."""
