"""The rules that write ATen ops in the tensor IR, with one file for each kind of op."""
