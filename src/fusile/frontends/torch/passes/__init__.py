"""This package holds the rewrites of ATen graphs. `capture.py` lists them in the order in which they run."""
