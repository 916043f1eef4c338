"""The user's own files, as they may travel: unchanged where that is safe."""

import ast
from importlib.util import decode_source
from pathlib import Path

from mysteryshop.errors import TaskError
from mysteryshop.models.architectures import source_files
from mysteryshop.orders.discretion import Discretion
from mysteryshop.orders.inlining import remove_docstrings
from mysteryshop.progress import console


def carry(entry: Path, discretion: Discretion, rename: str | None = None) -> dict[str, bytes]:
    """`entry`, then the modules beside it that it imports, by their paths in the order."""
    if not entry.is_file():
        raise TaskError(f"{entry} is not a file.")
    files = {}
    for path in source_files(entry) if entry.suffix == ".py" else [entry]:
        name = rename if rename and path == entry else path.relative_to(entry.parent).as_posix()
        discretion.check(name, f"The name of {path}")
        files[name] = _module(path, name, discretion) if path.suffix == ".py" else _text(path, discretion)
    return files


def _text(path: Path, discretion: Discretion) -> bytes:
    content = path.read_bytes()
    for number, line in enumerate(content.replace(b"\0", b"").decode(errors="replace").splitlines(), 1):  # or UTF-16
        discretion.check(line, f"{path}, line {number},")
    return content


def _module(path: Path, name: str, discretion: Discretion) -> bytes:
    content = path.read_bytes()
    tree = ast.parse(content)
    imports = _TopLevelImports(depth=name.count("/"))
    imports.visit(remove_docstrings(tree))
    for node in ast.walk(tree):
        for _, value in ast.iter_fields(node):
            if isinstance(value, str):
                discretion.check(value, f"{path}, line {getattr(node, 'lineno', 1)},")
    found = discretion.giveaway(decode_source(content))
    if not found and not imports.changed:
        return content
    bare = ast.unparse(tree) + "\n"
    discretion.check(bare, str(path))
    reason = f"they mention '{found}'" if found else "its relative imports had to be rewritten"
    console.print(f"{path} goes without its comments and docstrings: {reason}.")
    return bare.encode()


class _TopLevelImports(ast.NodeTransformer):
    """A task's folder is imported as a package, but an order's is not, so imports that reach it become absolute."""

    def __init__(self, depth: int) -> None:
        self.depth, self.changed = depth, False

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.stmt:
        if node.level <= self.depth:
            return node
        self.changed = True
        absolute = ast.ImportFrom(node.module, node.names, 0) if node.module else ast.Import(node.names)
        return ast.copy_location(absolute, node)
