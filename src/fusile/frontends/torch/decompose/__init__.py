"""This package decomposes composite ATen ops during tracing, before the partitioner chooses what to save."""
