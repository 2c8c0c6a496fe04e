"""Iteration spaces: the form in which the segmenter sees what a kernel would compute.

`anchors.py` picks the values that are computed exactly once, and `body.py` inlines everything else into them.
`space.py` puts anchors on common axes, which is what fusing them means. `outline.py` summarizes a space for the
schedulers to judge, and `dissolve.py` turns the final space into a `Segment`.
"""
