"""The workloads and models that `benchmarks.run` times. `sets.py` lists them."""
