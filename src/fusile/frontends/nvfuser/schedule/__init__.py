"""This package applies the steps of a hand schedule, and reads off what they say about streams and meshes."""
