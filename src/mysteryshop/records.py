"""Frozen, typed records, and messages for the ones that users fill in wrongly."""

from collections.abc import Iterator
from typing import get_args

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from mysteryshop.errors import suggest


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_switch_as_number(cls, value: object, info: ValidationInfo) -> object:
        # Otherwise `crop_padding = true` would quietly mean one pixel.
        if isinstance(value, bool) and cls.model_fields[info.field_name or ""].annotation in (int, float):
            raise ValueError("give a number, not true or false.")
        return value


def explain(error: ValidationError, record: type[BaseModel]) -> str:
    """One sentence per fault, each naming its key."""
    faults: list[str] = []
    for fault in error.errors():
        location = [str(part) for part in fault["loc"]]
        key = ".".join(location)
        if fault["type"] == "extra_forbidden":
            faults.insert(0, f"Unknown key '{key}'. {_suggest_key(record, location)}")
        elif fault["type"] == "missing":
            faults.append(f"'{key}' is missing.")
        elif fault["type"] == "value_error":
            faults.append(f"{key + ': ' if key else ''}{fault['ctx']['error']}")
        else:
            faults.append(f"'{key}' is {fault['input']!r}. {fault['msg']}.")
    return " ".join(faults)


def _tables(record: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, type[BaseModel]]]:
    """The records within this one, at any depth, by their dotted names."""
    for name, field in record.model_fields.items():
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield prefix + name, kind
                yield from _tables(kind, f"{prefix}{name}.")


def _suggest_key(record: type[BaseModel], location: list[str]) -> str:
    *path, key = location
    tables = dict(_tables(record))
    for name, table in tables.items():
        if key in table.model_fields:
            return f"It belongs under [{name}]."
    known = tables.get(".".join(path), record).model_fields
    return suggest(key.lower(), known) if known else "There are no settings."
