"""This package holds the `fusile` command, with its demo and its doctor, and `fusile.explain`."""
