"""This package holds the rules that translate ATen ops into the tensor IR, with one file for each kind of op."""
