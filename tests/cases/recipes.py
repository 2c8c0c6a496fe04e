"""Runs the code of `docs/recipes.md`."""

import re
from pathlib import Path

import torch
from support import DEVICE

PAGE = Path(__file__).parents[2] / "docs" / "recipes.md"


def follow(title, backend="fusile", **given):
    """Run the recipe under that title on the tests' device, with the `given` variables. Return all its variables."""
    code = re.search(rf"^## {title}\n.*?```python\n(.*?)```", PAGE.read_text(), re.DOTALL | re.MULTILINE)[1]
    names = {"torch": torch, "backend": backend, **given}
    exec(code.replace('"cuda"', repr(DEVICE.type)).replace('"fusile"', "backend"), names)
    return names
