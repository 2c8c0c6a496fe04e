"""How the benchmarks compile, time and check their cases."""
