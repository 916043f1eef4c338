"""Stand-alone source for one of this package's functions, so that an order runs the very code that a pool does."""

import ast
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from importlib import import_module

from mysteryshop import errors

_PACKAGE = __name__.partition(".")[0]

Import = tuple[str | None, str]  # the module after `from`, if any, and what follows `import`


def standalone_source(root: Callable[..., object], ending: str) -> str:
    """`root` and all that it needs from this package, then `ending`, whose imports join the others at the top."""
    inliner = _Inliner()
    inliner.include(root.__module__, root.__name__)
    last = []
    for statement in ast.parse(ending).body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            inliner.imports.update(_as_import(statement, alias) for alias in statement.names)
        else:
            last.append(statement)
    blocks = [_import_block(inliner.imports), *map(ast.unparse, [*inliner.definitions, *last])]
    return "\n\n\n".join(blocks) + "\n"


def remove_docstrings(tree: ast.Module) -> ast.Module:
    """In place. Any string that stands alone as a statement counts as one."""
    for node in ast.walk(tree):
        for field in ("body", "orelse", "finalbody"):
            if isinstance(block := getattr(node, field, None), list) and block:
                kept = [item for item in block if not (isinstance(item, ast.Expr) and _is_text(item.value))]
                setattr(node, field, kept or [ast.Pass()])
    return tree


def _is_text(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


class _Inliner:
    """Collects top-level definitions, each after those that it uses."""

    def __init__(self) -> None:
        self.imports: set[Import] = set()
        self.definitions: list[ast.stmt] = []
        self._scopes: dict[str, dict[str, ast.stmt]] = {}
        self._owners: dict[str, ast.stmt] = {}

    def include(self, module: str, name: str) -> None:
        if module not in self._scopes:
            tree = _BareCode().visit(remove_docstrings(ast.parse(inspect.getsource(import_module(module)))))
            self._scopes[module] = {bound: statement for statement in tree.body for bound in _names_bound(statement)}
        statement = self._scopes[module].get(name)
        if isinstance(statement, ast.Import | ast.ImportFrom):
            alias = next(alias for alias in statement.names if _name_of(alias) == name)
            source, _ = imported = _as_import(statement, alias)
            if source and source.partition(".")[0] == _PACKAGE:
                assert alias.asname is None, f"{module} renames {alias.name}"
                self.include(source, name)
            else:
                self.imports.add(imported)
        elif statement is not None and self._owners.get(name) is not statement:
            assert name not in self._owners, f"two shipped modules define {name}"
            self._owners |= dict.fromkeys(_names_bound(statement), statement)
            for node in ast.walk(statement):
                if isinstance(node, ast.Name):
                    self.include(module, node.id)
            self.definitions.append(statement)


class _BareCode(ast.NodeTransformer):
    """Drops annotations, and the checks that raise this package's errors: the task has passed those already."""

    def visit_arg(self, node: ast.arg) -> ast.arg:
        return ast.arg(node.arg)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        return self.generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.Assign | None:
        return None if node.value is None else ast.copy_location(ast.Assign([node.target], node.value), node)

    def visit_If(self, node: ast.If) -> ast.AST | None:
        match node:
            case ast.If(body=[ast.Raise(exc=ast.Call(func=ast.Name(id=raised)))], orelse=[]) if raised in vars(errors):
                return None
        return self.generic_visit(node)


def _names_bound(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return [_name_of(alias) for alias in statement.names]
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [statement.name]
    if isinstance(statement, ast.Assign):
        return [node.id for target in statement.targets for node in ast.walk(target) if isinstance(node, ast.Name)]
    return []


def _name_of(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _as_import(statement: ast.Import | ast.ImportFrom, alias: ast.alias) -> Import:
    return statement.module if isinstance(statement, ast.ImportFrom) else None, ast.unparse(alias)


def _import_block(imports: Iterable[Import]) -> str:
    """The standard library, then the rest."""
    names: dict[tuple[str, str], list[str]] = defaultdict(list)
    for source, name in sorted(imports, key=lambda item: (item[0] or "", item[1])):
        names[(source, f"from {source} import") if source else (name.split()[0], "import")].append(name)
    standard: list[str] = []
    others: list[str] = []
    for (module, start), listed in names.items():
        group = standard if module.partition(".")[0] in sys.stdlib_module_names else others
        group.append(f"{start} {', '.join(listed)}")
    return "\n\n".join("\n".join(group) for group in (standard, others) if group)
