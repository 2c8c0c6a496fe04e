"""This package holds the functions behind `fd.ops`. Their parameters have nvFuser's names."""

from fusile.frontends.nvfuser.ops import (  # noqa: F401
    attention,
    factories,
    indexing,
    library,
    pointwise,
    reductions,
    scaled_matmuls,
    views,
)
