"""Decides which ops share a kernel, by cutting a fusion into segments."""
