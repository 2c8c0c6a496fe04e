"""Iteration spaces: what one kernel would compute, in the form on which fusion decisions are made."""
