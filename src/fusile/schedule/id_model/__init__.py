"""The IdModel, as in nvFuser: which axes of a schedule are the same, and which of them gives a loop its extent."""
