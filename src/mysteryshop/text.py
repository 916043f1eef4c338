"""Text from users' and providers' files, made safe to show."""


def printable(text: str) -> str:
    """With control codes spelt out, so that they cannot hide, reorder or forge what is near them."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
