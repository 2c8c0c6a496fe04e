"""The automatic schedulers. Each family says what it can compute, how long that takes, and by which schedule."""
