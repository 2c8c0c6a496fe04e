"""Reads and writes the checkpoints of Hugging Face's models, with their weights packed.

`loading.py` is the table of contents. `files.py` opens a checkpoint, and `matrices.py` groups its tensors into
quantized matrices. `schemes.py` reads the `quantization_config`, which gives each matrix one of the layouts of
`layouts.py`. `places.py` finds where a matrix belongs in the model, and `layers.py` makes the layers. `saving.py` goes
the other way.
"""
