"""Stencil kernels, in which a thread computes a small tile of neighbouring elements and shares their loads.

`problem.py` gives each axis its role, `values.py` unrolls one tile, `plan.py` spreads the tiles over the grid,
`search.py` chooses the tile, and `scheduler.py` says which spaces these kernels take.
"""
