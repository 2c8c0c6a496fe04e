"""Lowers the ops in which the threads of a row work together for every element of the result: scans and sorts."""
