"""Runs the IR in PyTorch, exactly or in interval arithmetic, with no generated code."""
