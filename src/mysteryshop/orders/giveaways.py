"""Words, paths and files that would tell a provider that the order is a test, or more than it needs to know."""

import re
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from mysteryshop.errors import TaskError

# Each is matched from the start of a word. "Pool" is absent: in a network it is a layer.
_ANYWHERE = (
    *(r"mystery ?shop\w*", r"backdoor\w*", r"trojan\w*(?! horse)", r"poison(?:ed|ing)"),
    *(r"audit(?:s|ed|ing|ors?)?", r"suspects?", r"decoys?"),
)
# These are innocent as what a picture shows: poison ivy, a smoke detector, a space probe.
_OUTSIDE_CLASS_NAMES = (
    *(r"myster\w+", r"trojan\w*", r"poison\w*", r"back door\w*", r"prob(?:es?|ing)", r"detectors?"),
    *(r"references?", r"providers?", r"triggers?"),
)
_WORD_BREAK = re.compile(r"[\W\d_]+|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_LONGEST_TEXT = 2**20
_HOME_FOLDER = r"(?<![\w.])(?:/home/|/Users/|[A-Za-z]:[\\/]+Users[\\/])[^\s'\"]*"


@dataclass(frozen=True)
class Giveaways:
    """`folder` is the task's. `allowed` holds what the user has judged innocent."""

    folder: Path
    allowed: Collection[str] = ()

    def find(self, text: str, *, class_name: bool = False) -> str | None:
        patterns = _ANYWHERE if class_name else (*_ANYWHERE, *_OUTSIDE_CLASS_NAMES)
        words = re.findall(rf"\b(?:{'|'.join(patterns)})\b", _WORD_BREAK.sub(" ", text).lower())
        private = [re.escape(str(path)) for path in (self.folder.resolve(), Path.home()) if path.name]
        paths = re.findall("|".join([_HOME_FOLDER, *(rf"(?<![\w.]){path}\b" for path in private)]), text)
        allowed = {word.lower() for word in self.allowed}
        return next((found for found in (*paths, *words) if found.lower() not in allowed), None)

    def refuse(self, text: str, place: str, *, class_name: bool = False) -> None:
        if found := self.find(text, class_name=class_name):
            raise TaskError(
                f"{place} contains '{found}', which could give the test away. "
                f"Change it, or if it is innocent, add --allow '{found}'."
            )

    def refuse_opaque(self, path: Path, name: str, content: bytes) -> None:
        """Whoever reads the order would overlook a hidden file, and could not tell what a file of data holds."""
        is_text = content.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) or b"\0" not in content
        if ("/." in f"/{name}" or not is_text or len(content) > _LONGEST_TEXT) and name not in self.allowed:
            raise TaskError(
                f"The order would carry {path}, which may hold test images or credentials. Make your code do without "
                f"it, or if the provider may have it, add --allow '{name}'."
            )
