"""Attacks and detectors by name. Each is a record of its settings, written `name:key=value,key=value`."""

from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import ClassVar, Generic, TypeVar

from pydantic import ValidationError

from mysteryshop.errors import TaskError, suggest
from mysteryshop.records import Record, explain


class Method(Record):
    name: ClassVar[str]

    @property
    def label(self) -> str:
        """The name, with the settings that differ from their defaults."""
        settings = ",".join(f"{key}={value}" for key, value in self.model_dump(exclude_defaults=True).items())
        return f"{self.name}:{settings}" if settings else self.name


Kind = TypeVar("Kind", bound=Method)


class Registry(Generic[Kind]):
    """Built-in methods are listed as `module:Class`, so that only the one in use is imported."""

    def __init__(self, noun: str, built_in: dict[str, str]) -> None:
        self._noun = noun
        self._methods: dict[str, str | type[Kind]] = dict(built_in)

    def register(self, method: type[Kind]) -> type[Kind]:
        if method.name in self._methods:
            raise TaskError(f"The {self._noun} '{method.name}' already exists.")
        self._methods[method.name] = method
        return method

    def names(self) -> list[str]:
        return list(self._methods | self._plug_ins())

    def kind(self, name: str) -> type[Kind]:
        method = self._methods.get(name) or self._plug_ins().get(name)
        if method is None:
            raise TaskError(f"Unknown {self._noun} '{name}'. {suggest(name, self.names())}")
        return resolve_name(method) if isinstance(method, str) else method

    def make(self, method: str | Kind) -> Kind:
        if not isinstance(method, str):
            return method
        name, _, settings = method.partition(":")
        kind = self.kind(name.strip())
        pairs = (setting.partition("=") for setting in settings.split(",") if setting.strip())
        try:
            return kind.model_validate({key.strip().replace("-", "_"): value.strip() for key, _, value in pairs})
        except ValidationError as error:
            raise TaskError(f"The {self._noun} '{method}': {explain(error, kind)}") from None

    def _plug_ins(self) -> dict[str, str]:
        return {point.name: point.value for point in entry_points(group=f"mysteryshop.{self._noun}s")}
