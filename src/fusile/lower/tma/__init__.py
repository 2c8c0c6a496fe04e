"""Lowers the copies that a hand schedule gives to TMA, the tensor memory accelerator of sm_90 and later.

Such a copy is first indexed like any other, element by element. `boxes.py` then proves that its loops bound to TMA move
exactly a box, `copies.py` emits the statements that move it, and `instructions.py` turns those into device calls.
"""
