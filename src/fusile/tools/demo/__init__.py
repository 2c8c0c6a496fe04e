"""`fusile demo`: a small transformer, trained through Fusile and checked against eager."""
