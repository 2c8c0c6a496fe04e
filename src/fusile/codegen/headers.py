"""Reads the device headers that kernels may include."""

import functools
from importlib.resources import files


@functools.cache
def headers() -> dict[str, str]:
    """Return the text of each file in `include/`, by name and in order of name. Callers must not change the result."""
    found = files("fusile.codegen").joinpath("include").iterdir()
    return dict(sorted((file.name, file.read_text(encoding="utf-8")) for file in found if file.is_file()))
