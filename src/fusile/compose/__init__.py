"""These modules build composite ops in the tensor IR for both frontends, such as quantization and skinny matmuls."""
