"""nvFuser's Python API. A definition is recorded, and then translated to the IR for the inputs that it meets."""
