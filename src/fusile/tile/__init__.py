"""The tile layer: warp-specialized kernels around tensor-core instructions, with asynchronous copies."""
