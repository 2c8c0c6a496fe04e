"""Times many plans of each kernel, and fits the constants of the time models to them."""
