"""Translates a recorded definition into a fusion."""
