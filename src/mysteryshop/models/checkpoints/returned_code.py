"""Whether the code that a delivery's loader would run is the architecture's. None of it is run here."""

import ast
import re
from collections.abc import Iterator, Mapping, Set
from posixpath import basename, dirname, join

from mysteryshop.files import digest_of

# Orders of 0.2.0 spelt the same networks otherwise. These are digests of its model.py, less the last line.
_EARLIER_ORDERS = re.compile(
    "0803702ac791b71b|55dfd67be3ecab76|67bfef58a99e6645|6e9c08da5185c8f3|725228c334ad607b|72e074dffb6274e1"
    "|8ee26a9cfcb449b8|9ca61d5c716f5298|aa6313cf4d9c43d8|b2fb9644283f4424|eacd94dc3fe1a13a"
)
_EARLIER_CALL = re.compile(r" +return _(\w+)\(\1, ('[^']+'), [\d(), ]+, Path\(__file__\)\.parent\)")


def edited_files(
    code: Mapping[str, bytes], own: Mapping[str, bytes], function: str, entries: Set[str], pickled: Set[str]
) -> Iterator[str]:
    """Those in `code` that stand for one of the architecture's `own` files, and differ from it.

    The first of those has the `function` that builds the network. An order may have renamed it, to model.py or to one
    of `entries`. `pickled` names the classes and functions of whole modules.
    """
    entry = next(iter(own), None)
    modules = {part for name in pickled for part in name.split(".")[:-1]}
    in_a_script = {name.removeprefix("__main__.") for name in pickled}
    for path, source in code.items():
        defined = set(re.findall(r"\b(?:class|def)\s+(\w+)", source.decode(errors="replace")))
        unpickles = basename(path.removesuffix("/__init__.py").removesuffix(".py")) in modules or defined & in_a_script
        namesake = max((name for name in own if f"/{path}".endswith(f"/{name}")), key=len, default=None)
        is_renamed = basename(path) == "model.py" and function in defined and not namesake
        hidden = f"{dirname(path)}.py" if basename(path) == "__init__.py" else None  # a package comes before a module
        if (unpickles and entry is None) or (hidden in entries) or any(f"/{hidden}".endswith(f"/{one}") for one in own):
            yield path
        elif path in entries or is_renamed or (namesake in (None, entry) and (namesake or unpickles)):
            for name, original in own.items():
                copy = path if name == entry else join(dirname(path), name)
                if copy in code and not _same(code[copy], original):
                    yield copy
        elif unpickles and namesake and not _same(source, own[namesake]):
            yield path


def _same(copy: bytes, original: bytes) -> bool:
    if len(copy) > 2 * len(original) + 2**16:
        return False
    found, wanted = _meaning(copy), _meaning(original)
    body, _, call = found.rpartition("\n")
    library = _EARLIER_CALL.fullmatch(call)
    same_call = all(part in wanted for part in library.groups()) if library else call == wanted.rpartition("\n")[2]
    return found == wanted or bool(same_call and _EARLIER_ORDERS.match(digest_of(body)))


def _meaning(source: bytes) -> str:
    """Without what an order may drop: comments, docstrings and the dots of relative imports."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value = ast.Name("pass")
    lines = (re.sub(r"^( *)(from \.+ (?=import)|(from )\.+)", r"\1\3", line) for line in ast.unparse(tree).splitlines())
    return "\n".join(line for line in lines if line.strip() not in ("", "pass"))
