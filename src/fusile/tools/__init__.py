"""The `fusile` command and `fusile.explain`."""
