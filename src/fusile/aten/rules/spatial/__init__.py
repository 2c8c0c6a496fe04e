"""Rules for ops that read a few neighbouring elements of an image or a sequence for each element of their result."""
