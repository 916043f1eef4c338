"""Reading the manual's blocks, and checking a command without running it."""

import argparse
import ast
import re
import runpy
import shlex
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import get_args
from unittest.mock import patch

import typer

from mysteryshop import ATTACKS, DETECTORS
from mysteryshop.cli import app
from mysteryshop.detectors.methods.model_distance import ProbeSet
from mysteryshop.research.studies import StudyName

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "examples/README.md"]
BLOCK = re.compile(r"(?:<!-- not run: ([^\n]+?) -->\s+)?^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
PLACEHOLDER = re.compile(r"[A-Z]+(:[A-Z]+|\.[a-z]+|\.\.\.)?")  # POOL, HOST:PORT, FILE.html, MODEL...


def blocks(text):
    """The language, the code, and the reason that the page gives for not running it."""
    for reason, language, code in BLOCK.findall(text):
        if language == "console":
            yield "sh", "\n".join(re.findall(r"^\$ (.*)", code, re.MULTILINE)), reason or "a transcript"
        elif language in ("sh", "bash", "shell", "python"):
            yield "python" if language == "python" else "sh", code, reason


def commands(code):
    """Each as words, with loops unrolled and a synopsis's optional parts written out."""

    def unroll(loop):
        return "\n".join(loop[3].replace(f"${loop[1]}", value) for value in loop[2].split())

    code = re.sub(r"for (\w+) in (.*?); do(.*?);?\s+done", unroll, code.replace("\\\n", " "), flags=re.DOTALL)
    code = re.sub(r"\[(--[^]]*)\](\.\.\.)?", r"\1", code)
    return [words for line in code.splitlines() if (words := shlex.split(line, comments=True))]


def reason_not_to_run(words):
    match words:
        case ["mysteryshop", *_] if "--ray" in words:
            return "it needs a cluster; see test_cluster.py"
        case ["mysteryshop", *_] if any(map(PLACEHOLDER.fullmatch, words)):
            return "a synopsis"
        case ["mysteryshop", "demo", *_]:
            return "test_install.py runs it"
        case ["python", script, *_] if script.startswith("benchmarks/"):
            return "a benchmark"
        case ["make" | "pip" | "pytest", *_]:
            return "it installs or tests the package"
        case ["hf", "download", *_]:
            return "a download"
    return None


def parse(words):
    """Fails on a wrong option, setting, script, target or extra. Other programs' commands are not checked."""
    match ["1" if word == "N" else word for word in words]:
        case ["mysteryshop", *arguments]:
            _parse_ours(arguments)
        case ["python", script, *arguments] if script.startswith("benchmarks/"):
            _parse_benchmark(ROOT / script, arguments)
        case ["make", target]:
            assert f"\n{target}:" in (ROOT / "Makefile").read_text()
        case ["pip", "install", *wanted]:
            project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
            for extras in re.findall(r"\[(.*?)\]", " ".join(wanted)):
                assert set(extras.split(",")) <= set(project["optional-dependencies"])


def parse_python(code):
    imports = [node for node in ast.parse(code).body if isinstance(node, ast.Import | ast.ImportFrom)]
    exec("\n".join(line for line in map(ast.unparse, imports) if "mysteryshop" in line), {})


def _parse_ours(arguments):
    command = typer.main.get_command(app)
    while hasattr(command, "commands") and not arguments[0].startswith("-"):
        command = command.commands[arguments.pop(0)]
    with suppress(typer.Exit):  # from --help and --version
        given = command.make_context("mysteryshop", arguments).params
        checks = {"detector": DETECTORS.make, "attack": ATTACKS.make, "final_attack": ATTACKS.make}
        checks |= {"name": get_args(StudyName).index, "probes": get_args(ProbeSet).index}
        for option, check in checks.items():
            values = given.get(option) or ()
            for value in [values] if isinstance(values, str) else values:
                if not PLACEHOLDER.fullmatch(value):
                    check(value)


class _Parsed(Exception):
    pass


def _parse_benchmark(script, arguments):
    if "parse_args" not in script.read_text(encoding="utf-8"):
        return

    def stop_after_parsing(parser):
        for action in parser._actions:  # a placeholder stands for any choice
            if action.choices:
                action.choices = [*action.choices, *filter(PLACEHOLDER.fullmatch, arguments)]
        assert parser.parse_known_args(arguments)[1] == []
        raise _Parsed

    with patch.object(argparse.ArgumentParser, "parse_args", stop_after_parsing), suppress(_Parsed):
        runpy.run_path(str(script), run_name="__main__")
