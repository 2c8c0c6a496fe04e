"""These modules build composite ops, such as quantization and skinny matmuls, in the tensor IR. Both frontends use
them.
"""
