"""Frozen, typed records, and messages for the ones that users fill in wrongly."""

from typing import get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from mysteryshop.errors import suggest


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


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


def _tables(record: type[BaseModel]) -> dict[str, type[BaseModel]]:
    return {
        name: kind
        for name, field in record.model_fields.items()
        for kind in (field.annotation, *get_args(field.annotation))
        if isinstance(kind, type) and issubclass(kind, BaseModel)
    }


def _suggest_key(record: type[BaseModel], location: list[str]) -> str:
    *path, key = location
    for name, table in _tables(record).items():
        if key in table.model_fields:
            return f"It belongs under [{name}]."
    for name in path:
        record = _tables(record)[name]
    return suggest(key, record.model_fields) if record.model_fields else "There are no settings."
