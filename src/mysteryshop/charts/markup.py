"""Names from users' files stay text: no markup, and no control codes that could reorder or hide what is near them."""

from markupsafe import Markup, escape

from mysteryshop.text import printable


def text(value: object) -> Markup:
    """`value` as inert HTML or SVG, unless it is `Markup` already."""
    if isinstance(value, Markup):
        return value
    return escape(printable(str(value)))


def element(name: str, *children: object, **attributes: object) -> Markup:
    """An underscore in an attribute's name stands for a hyphen; an attribute that is None is left out."""
    given = {key.replace("_", "-"): value for key, value in attributes.items() if value is not None}
    written = "".join(f' {key}="{text(round(v, 2) if isinstance(v, float) else v)}"' for key, v in given.items())
    return Markup(f"<{name}{written}>{''.join(map(text, children))}</{name}>")
