"""Takes a segment from its plan to its launches: specialization, reuse, tuning, checks and CUDA graphs."""
