"""Importing an optional dependency."""

import importlib
from types import ModuleType

from mysteryshop.errors import TaskError


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except Exception as error:  # a build that does not suit this torch fails in many ways
        raise TaskError(
            f"{purpose} needs the extra '{extra}': run pip install '.[{extra}]' in mysteryshop's folder. ({error})"
        ) from error
