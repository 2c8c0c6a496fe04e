"""Shows how the CUDA that Fusile generates for a fixed corpus differs between two versions, with no GPU."""
