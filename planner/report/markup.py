"""Builds HTML in which every string is text, unless it was made here."""

from html import escape


class Markup(str):
    """A string that is HTML already."""


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """`class_` and `data_x` give `class` and `data-x`. An attribute that is `None` is left out."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    if name in ("input", "meta", "wbr"):
        return Markup(f"<{name}{written}>")
    inner = "".join(each if isinstance(each, Markup) else escape(str(each)) for each in children)
    return Markup(f"<{name}{written}>{inner}</{name}>")
