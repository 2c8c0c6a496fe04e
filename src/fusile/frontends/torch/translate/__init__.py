"""Translates an ATen graph into a fusion."""
