"""The shell command that repeats a result."""

import os
import re
import shlex

from mysteryshop.research.evaluation.results import Evaluation
from mysteryshop.verdicts.confirm import Confirmation
from mysteryshop.verdicts.results import Audit
from mysteryshop.verdicts.scan import Scan

Result = Audit | Scan | Confirmation | Evaluation

_MODULE = re.compile(r"<\w+>")  # what a result calls a model that was handed over in memory


def command_for(result: Result) -> list[str] | None:
    """Its lines, or None if the task or a model existed only in Python. Defaults can change, so are spelt out."""
    options: list[tuple[str, object]]
    if isinstance(result, Evaluation):
        name, paths = "evaluate", [result.pool.path]
        options = [("detector", row.label) for row in result.detectors]
        options += [("test", result.test), ("min-asr", result.min_asr or None)]
    elif isinstance(result, Confirmation):
        name, paths = "confirm", [result.models[0].path]
        options = [("pool", result.pool.path), ("images", result.images)]
    else:
        name, paths = "audit" if isinstance(result, Audit) else "scan", [model.path for model in result.models]
        options = [("detector", result.detector.label)]
        if isinstance(result, Audit):
            options = [("pool", result.pool.path), *options, ("alpha", result.alpha), ("rule", result.rule)]
            options.append(("same-provider", True if result.provider else None))
            options.append(("grow", True if result.growth else None))
        else:
            options.append(("seed", result.seed))
    inputs = result.inputs
    if inputs.task is None or any(map(_MODULE.fullmatch, paths)):
        return None
    options += [("task", inputs.task), ("weights", inputs.weights), ("device", inputs.device)]
    arguments = [_quoted(f"./{path}" if path.startswith("-") else path) for path in paths]
    for option, value in options:
        if value is not None:
            arguments.append(f"--{option}" if value is True else f"--{option} {_quoted(str(value))}")
    return [f"mysteryshop {name} \\", *(f"  {argument} \\" for argument in arguments[:-1]), f"  {arguments[-1]}"]


def _quoted(word: str) -> str:
    """A control code would not survive being shown and copied, so such a word is spelt in the shell's escapes."""
    if word.isprintable():
        return shlex.quote(word)
    letters = (chr(byte) if chr(byte).isalnum() and byte < 128 else f"\\{byte:03o}" for byte in os.fsencode(word))
    return f"$'{''.join(letters)}'"
