"""`fusile.explain`, which shows what was compiled, as text or as an HTML page."""
