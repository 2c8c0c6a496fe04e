"""Takes composite ATen ops apart while tracing, before the partitioner chooses what to save."""
