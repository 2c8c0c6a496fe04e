"""What `fusile.explain` finds out, and how that is shown."""
