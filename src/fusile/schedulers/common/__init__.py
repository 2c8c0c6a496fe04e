"""What several schedulers share: steps of a schedule, the choice of persistent buffers, and the cost model."""
