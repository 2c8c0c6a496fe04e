"""Builds HTML in which every string is text, unless it was built here."""

import html
from collections.abc import Iterable


class Markup(str):
    pass


Content = str | Iterable["Content"]


def tag(name: str, /, *content: Content, **attributes: object) -> Markup:
    """An attribute `kind` is written as `class`, and underscores as hyphens."""
    pairs = (("class" if key == "kind" else key.replace("_", "-"), value) for key, value in attributes.items())
    written = "".join(f' {key}="{html.escape(str(value))}"' for key, value in pairs)
    return Markup(f"<{name}{written}>{_text(content)}</{name}>")


def _text(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else html.escape(content, quote=False)
    return "".join(map(_text, content))
