"""The source archive, a wheel and a git URL, away from the checkout. Nothing is downloaded."""

import ast
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib.metadata import distribution, packages_distributions
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
NEEDS_AN_EXTRA = {"transport.py"}  # imported only once Ray is


def call(*command, cwd, **variables):
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(("PYTHON", "PIP_", "GIT_"))}
    settings = {"PIP_CONFIG_FILE": os.devnull, "GIT_CONFIG_GLOBAL": os.devnull, "PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run(command, cwd=cwd, env=inherited | settings | variables, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def names(requirements):
    return {canonicalize_name(Requirement(text).name) for text in requirements}


def borrow(requirements, folder):
    """Link what is installed here for these requirements and for theirs, and nothing else."""
    waiting, seen = [Requirement(text) for text in requirements], set()
    while waiting:
        requirement = waiting.pop()
        if requirement in seen:
            continue
        seen.add(requirement)
        found = distribution(requirement.name)
        for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (folder / top).exists():
                (folder / top).symlink_to(found.locate_file(top))
        for needed in map(Requirement, found.requires or ()):
            if not needed.marker or any(needed.marker.evaluate({"extra": one}) for one in ("", *requirement.extras)):
                waiting.append(needed)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The source archive, unpacked."""
    folder = tmp_path_factory.mktemp("sdist")
    call(sys.executable, "-m", "hatchling", "build", "--target", "sdist", "--directory", folder, cwd=ROOT)
    shutil.unpack_archive(*folder.glob("*.tar.gz"), folder)
    return folder / f"mysteryshop-{PROJECT['version']}"


@pytest.fixture
def install(tmp_path):
    """Into a new environment that has the declared dependencies only: no extra, no test tool and no checkout."""

    def install(requirement):
        home, builder = tmp_path / "environment", tmp_path / "builder"
        venv.create(home, symlinks=True)
        paths = sysconfig.get_paths("venv", {"base": home, "platbase": home})
        site, python = Path(paths["purelib"]), Path(paths["scripts"], "python")
        builder.mkdir()
        borrow(PROJECT["dependencies"], site)
        borrow(["hatchling"], builder)
        seen = "import importlib.util, sys; print(*filter(importlib.util.find_spec, sys.argv[1:]))"
        assert call(python, "-c", seen, "mysteryshop", "torch", "ray", "gudhi", "pytest", cwd=tmp_path) == "torch\n"
        pip = [sys.executable, "-m", "pip", "--python", python, "install", "--no-index", "--no-build-isolation"]
        call(*pip, "--no-cache-dir", requirement, cwd=tmp_path, PYTHONPATH=str(builder))
        return SimpleNamespace(command=python.with_name("mysteryshop"), files=files_in(site / "mysteryshop"))

    return install


def test_the_source_archive_has_the_whole_package_and_no_junk(source):
    files = [Path(name) for name in files_in(source)]
    assert files_in(source / "src/mysteryshop").keys() == files_in(ROOT / "src/mysteryshop").keys()
    assert {path.parts[0] for path in files} == {
        *("benchmarks", "docs", "examples", "scripts", "src", "tests"),
        *(".gitignore", "CHANGELOG.md", "LICENSE", "Makefile", "PKG-INFO", "README.md", "pyproject.toml"),
    }
    kinds = {".py", ".typed", ".html", ".css", ".md", ".png", ".toml", ".sh", ".yml", ".json"}
    odd = [path for path in files if len(path.parts) > 1 and path.suffix not in kinds]
    assert [path for path in odd if not path.is_relative_to("tests/shipping/released")] == []
    assert sum((source / path).stat().st_size for path in files) < 4_000_000


def test_the_dependencies_are_what_the_package_imports():
    core = names(PROJECT["dependencies"])
    extras = names(
        text
        for extra, texts in PROJECT["optional-dependencies"].items()
        if extra not in ("dev", "test-extras")
        for text in texts
    )
    homes, used = packages_distributions(), set()
    for path in (ROOT / "src").rglob("*.py"):
        tree = ast.parse(path.read_bytes())
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                modules = [node.module] if isinstance(node, ast.ImportFrom) else [name.name for name in node.names]
                tops = {module.partition(".")[0] for module in modules} - {"mysteryshop", *sys.stdlib_module_names}
                needed = names(home for top in tops for home in homes.get(top, [top]))
                always = node in tree.body and path.name not in NEEDS_AN_EXTRA
                assert needed <= (core if always else core | extras), path
                used |= needed
    assert core <= used


def test_an_installed_wheel_runs_the_demo(source, install, tmp_path):
    call(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path, cwd=source)
    installed = install(*tmp_path.glob("*.whl"))
    assert installed.files == files_in(source / "src/mysteryshop")
    assert {"py.typed", "report/templates/page.html", "report/templates/style.css"} <= installed.files.keys()

    one_core = {"OMP_NUM_THREADS": "1", "LOKY_MAX_CPU_COUNT": "1", "CUDA_VISIBLE_DEVICES": ""}
    honest, backdoored = json.loads(call(installed.command, "demo", "--json", cwd=tmp_path, **one_core))["models"]
    planted = json.loads((tmp_path / "demo/providers/members/semantic-0000.json").read_text())
    assert (honest["verdict"], backdoored["verdict"]) == ("no-evidence", "flagged")
    assert backdoored["target_class"] == planted["target_class"]
    report = (tmp_path / "demo/report.html").read_text(encoding="utf-8")
    assert all(part in report for part in (honest["sha256"], backdoored["sha256"], "<svg", "data:image/png"))


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_git_url_installs_the_same_files_as_the_wheel_and_starts(source, install, tmp_path):
    repository = shutil.copytree(source, tmp_path / "repository")
    for command in ("init", "add .", "-c user.name=test -c user.email= commit --message=source"):
        call("git", *command.split(), cwd=repository)
    installed = install(f"git+{repository.as_uri()}")
    assert installed.files == files_in(source / "src/mysteryshop")
    assert call(installed.command, "--version", cwd=tmp_path) == f"mysteryshop {PROJECT['version']}\n"
