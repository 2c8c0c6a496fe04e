"""A target is a place where kernels run. There are two: a GPU (`cuda`) and the CPU (`emulator`)."""
