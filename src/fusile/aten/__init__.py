"""This package translates ATen ops into the tensor IR, for both frontends.

`registry.py` defines what a rule is, and `rules/` holds the rules. `support.py` and `argument_checks.py` decide which
ops must run as calls instead. `sizes.py` converts symbolic sizes, and `graphs.py` and `aliases.py` help passes to read
and edit ATen graphs.
"""
