"""The functions behind `fd.ops`. Their parameters have nvFuser's names."""

from fusile.definition.ops import factories, indexing, library, pointwise, reductions, scaled_products, views  # noqa: F401
