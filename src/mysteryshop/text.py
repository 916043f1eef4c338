"""Text from users' and providers' files, made safe to show."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """With control codes spelt out, so that they cannot hide, reorder or forge what is near them."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def class_name(index: int, classes: Sequence[str]) -> str:
    return f"class {index}" + f" ({classes[index]})" * (classes[index] != str(index))
