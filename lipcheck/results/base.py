"""The JSON form that the results share."""

from dataclasses import asdict, dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any

from lipcheck.report import SCHEMA, strict_json


@dataclass(frozen=True)
class Result:
    def to_dict(self) -> dict[str, Any]:
        """The result as strict JSON data. `before` and `after` have the keys of `estimate`'s."""
        names = (each.name for each in fields(self) if each.name != "module")
        return strict_json({"schema": SCHEMA, **{name: _as_data(getattr(self, name)) for name in names}})


def _as_data(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_as_data(each) for each in value]
    if hasattr(value, "to_dict"):
        return value.to_dict()
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    return str(value) if isinstance(value, Path) else value
