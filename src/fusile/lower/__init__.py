"""Lowering, which turns a schedule into kernel IR. `passes.py` lists the passes in order.

The first pass builds the loop nests, from `loops.py`, `statements.py`, `storage.py` and `nesting.py`. Each later pass
rewrites kernel IR. Lowering does not trust the schedule: what it cannot prove correct raises `ScheduleError`.
"""
