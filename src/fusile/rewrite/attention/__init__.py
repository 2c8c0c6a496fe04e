"""Makes flash kernels' segments of the calls in which attention is written. `fuse.py` is the place to start."""
