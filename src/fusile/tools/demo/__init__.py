"""Implements `fusile demo`, which trains a small transformer through Fusile and checks it against eager."""
