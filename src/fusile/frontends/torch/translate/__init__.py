"""This package translates an ATen graph into a fusion, with the rules of `fusile.aten`."""
