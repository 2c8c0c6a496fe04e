"""This package compiles, caches, runs and validates definitions."""
