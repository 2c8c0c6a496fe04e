"""Flash attention: a block holds a tile of rows, and streams tiles of columns through two or more chained GEMMs.

The rows are queries and the columns keys, except in the kernel for the keys' and values' gradients, where it is the
other way round. `docs/attention.md` follows one kernel.
"""
