"""Compiles, caches, runs and validates definitions."""
