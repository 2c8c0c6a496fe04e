"""The scheduling language: iteration domains, stages, and the primitives that transform them."""
