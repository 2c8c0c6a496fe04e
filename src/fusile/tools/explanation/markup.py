"""Builds HTML. Every string is escaped unless it is `Markup`, so a user's source line cannot become a tag."""

import html
from collections.abc import Iterable


class Markup(str):
    """A string that is HTML already."""


Content = str | Iterable["Content"]


def tag(name: str, /, *content: Content, **attributes: object) -> Markup:
    """Build an element. The attribute `kind` is written as `class`, and underscores in the others become hyphens."""
    pairs = (("class" if key == "kind" else key.replace("_", "-"), value) for key, value in attributes.items())
    written = "".join(f' {key}="{html.escape(str(value))}"' for key, value in pairs)
    return Markup(f"<{name}{written}>{_text(content)}</{name}>")


def _text(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else html.escape(content, quote=False)
    return "".join(map(_text, content))
