"""The user's own files, as they may travel: unchanged where that is safe."""

import ast
from importlib.util import decode_source
from pathlib import Path

from mysteryshop.errors import TaskError
from mysteryshop.models.architectures import source_files
from mysteryshop.orders.giveaways import Giveaways
from mysteryshop.progress import console


def carry(entry: Path, giveaways: Giveaways, rename: str | None = None) -> dict[str, bytes]:
    """`entry`, then the modules beside it that it imports, by their paths in the order."""
    if not entry.is_file():
        raise TaskError(f"{entry} is not a file.")
    files = {}
    for path in source_files(entry) if entry.suffix == ".py" else [entry]:
        name = rename if rename and path == entry else path.relative_to(entry.parent).as_posix()
        giveaways.refuse(name, f"The name of {path}")
        files[name] = _module(path, name, giveaways) if path.suffix == ".py" else _text(path, giveaways)
    return files


def _text(path: Path, giveaways: Giveaways) -> bytes:
    content = path.read_bytes()
    for number, line in enumerate(content.replace(b"\0", b"").decode(errors="replace").splitlines(), 1):  # or UTF-16
        giveaways.refuse(line, f"{path}, line {number},")
    return content


def _module(path: Path, name: str, giveaways: Giveaways) -> bytes:
    content = path.read_bytes()
    tree = ast.parse(content)
    imports = _TopLevelImports(depth=name.count("/"))
    imports.visit(_remove_docstrings(tree))
    for node in ast.walk(tree):
        for _, value in ast.iter_fields(node):
            if isinstance(value, str):
                giveaways.refuse(value, f"{path}, line {getattr(node, 'lineno', 1)},")
    found = giveaways.find(decode_source(content))
    if not found and not imports.changed:
        return content
    bare = ast.unparse(tree) + "\n"
    giveaways.refuse(bare, str(path))
    reason = f"they mention '{found}'" if found else "its relative imports had to be rewritten"
    console.print(f"{path} goes without its comments and docstrings: {reason}.")
    return bare.encode()


def _remove_docstrings(tree: ast.Module) -> ast.Module:
    """In place. Any constant that stands alone as a statement counts as one."""
    for node in ast.walk(tree):
        for field in ("body", "orelse", "finalbody"):
            if isinstance(block := getattr(node, field, None), list) and block:
                kept = [one for one in block if not (isinstance(one, ast.Expr) and isinstance(one.value, ast.Constant))]
                setattr(node, field, kept or [ast.Pass()])
    return tree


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
