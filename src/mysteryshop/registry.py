"""Attacks and detectors by name. Each is a record of its settings, written `name:key=value,key=value`."""

import inspect
import os
import runpy
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import ClassVar, Generic, TypeVar

from pydantic import ValidationError

from mysteryshop.errors import TaskError, suggest
from mysteryshop.records import Record, explain

_PLUG_IN_FILES = "MYSTERYSHOP_PLUGINS"
_files_run: dict[str, str | None] = {}  # with what went wrong in each


class Method(Record):
    name: ClassVar[str]

    @property
    def label(self) -> str:
        """The name, with the settings that differ from their defaults."""
        settings = ",".join(f"{key}={value}" for key, value in self.model_dump(exclude_defaults=True).items())
        return f"{self.name}:{settings}" if settings else self.name


Kind = TypeVar("Kind", bound=Method)


class Registry(Generic[Kind]):
    """Built-in methods are listed as `module:Class`, so that only the one in use is imported.

    Plug-ins are entry points, and files named in `MYSTERYSHOP_PLUGINS`. None is loaded to use a built-in method.
    """

    def __init__(self, base: type, built_in: dict[str, str]) -> None:
        self._base, self._noun = base, base.__name__.lower()
        self._methods: dict[str, str | type[Kind]] = dict(built_in)

    def register(self, method: type[Kind]) -> type[Kind]:
        self._check(method)
        if method.name in self._methods:
            raise TaskError(f"The {self._noun} '{method.name}' already exists.")
        self._methods[method.name] = method
        return method

    def names(self) -> list[str]:
        """Of the methods that can be used. `faults` explains the others."""
        working, _ = self._plug_ins()
        return list(dict.fromkeys([*self._methods, *working]))

    def faults(self) -> list[str]:
        """A message for each plug-in that cannot be used."""
        return self._plug_ins()[1]

    def kind(self, name: str) -> type[Kind]:
        file_faults = [] if name in self._methods else _run_files()
        if method := self._methods.get(name):
            return resolve_name(method) if isinstance(method, str) else method
        if name in self._entry_points():
            return self._load(name)
        raise TaskError("\n".join([f"Unknown {self._noun} '{name}'. {suggest(name, self.names())}", *file_faults]))

    def make(self, method: str | Kind) -> Kind:
        if not isinstance(method, str):
            return method
        name, _, settings = method.partition(":")
        kind = self.kind(name.strip())
        pairs = (setting.partition("=") for setting in settings.split(",") if setting.strip())
        written = {key.strip().replace("-", "_"): value.strip() for key, _, value in pairs}
        try:
            return kind.model_validate({key: None if value == "None" else value for key, value in written.items()})
        except ValidationError as error:
            raise TaskError(f"The {self._noun} '{method}': {explain(error, kind)}") from None

    def _entry_points(self) -> dict[str, set[str]]:
        points = entry_points(group=f"mysteryshop.{self._noun}s")
        return {name: {point.value for point in points.select(name=name)} for name in sorted(points.names)}

    def _plug_ins(self) -> tuple[list[str], list[str]]:
        """The names of the entry points that work, and the faults of all plug-ins."""
        working, faults = [], _run_files()
        for name in self._entry_points():
            try:
                working.append(self._load(name).name)
            except TaskError as error:
                faults.append(str(error))
        return working, faults

    def _load(self, name: str) -> type[Kind]:
        source, *namesakes = sorted(self._entry_points()[name])
        try:
            method: type[Kind] = resolve_name(source)
            self._check(method)
            if method.name != name:
                raise TaskError(f"Its class has the name '{method.name}', which must be that of the entry point.")
            if namesakes or self._methods.get(name, method) is not method:
                raise TaskError(f"Another {self._noun} has that name.")
        except (Exception, SystemExit) as error:
            raise TaskError(f"The {self._noun} plug-in '{name}' ({source}) cannot be used. {_told(error)}") from error
        return method

    def _check(self, method: type[Kind]) -> None:
        if not (isinstance(method, type) and issubclass(method, self._base)):
            raise TaskError(f"{method!r} is not a subclass of {self._base.__name__}.")
        if lacking := sorted(name for name in method.__class_vars__ if not hasattr(method, name)):
            raise TaskError(f"{method.__name__} must set: {', '.join(lacking)}.")
        if inspect.isabstract(method):
            raise TaskError(f"{method.__name__} must define: {', '.join(sorted(method.__abstractmethods__))}.")


def _run_files() -> list[str]:
    """Run each plug-in file once, so that it registers its methods, and say which ones failed."""
    paths = list(filter(None, os.environ.get(_PLUG_IN_FILES, "").split(os.pathsep)))
    for path in paths:
        if path not in _files_run:
            _files_run[path] = None
            try:
                # Its classes belong to no importable module, so they reach worker processes whole and not by name.
                runpy.run_path(path, run_name="mysteryshop_plug_in")
            except (Exception, SystemExit) as error:
                _files_run[path] = f"The plug-in file {path} cannot be used. {_told(error)}"
    return [fault for path in paths if (fault := _files_run[path])]


def _told(error: BaseException) -> str:
    return str(error) if isinstance(error, TaskError) else f"{type(error).__name__}: {error}"
