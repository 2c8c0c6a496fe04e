"""The segmenter, which decides which ops share a kernel.

Every anchor (see `space/`) starts as a kernel of its own. `cut.py` lists the rounds in which pairs of them are tried,
and `merging.py` makes each decision by asking the schedulers whether one kernel is legal and faster than two.
"""
