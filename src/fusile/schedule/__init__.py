"""The scheduling language, in which both the automatic schedulers and users say how a kernel loops.

`domain.py` has axes and their transforms, `stage.py` the loops of one op, and `primitives.py` the operations that
relate ops: caches, rfactor, propagation and inlining. `id_model/` knows which axes are the same. Nothing here chooses a
schedule, which is the job of `schedulers/`.
"""
