"""What is on, and how severe: arguments first, then `[tool.trainguard]` in the nearest pyproject.toml."""

import os
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainguard.findings import SEVERITIES, Severity
from trainguard.rules.catalogue import catalogue, families, unknown_rule

_KEYS = ("on_error", "ignore", "severity")
_SWITCH = {"": True, "on": True, "1": True, "true": True, "off": False, "0": False, "false": False}


@dataclass(frozen=True)
class Settings:
    on_error: str = "raise"
    ignore: frozenset[str] = frozenset()
    """Rule ids, with families expanded."""
    severity: Mapping[str, Severity] = field(default_factory=dict)


def resolve(
    *, on_error: str | None = None, ignore: Iterable[str] | None = None, severity: Mapping[str, str] | None = None
) -> Settings:
    """Validate the settings. `None` means not given. Raises `ValueError` for any that is wrong."""
    given = {"on_error": on_error, "ignore": ignore, "severity": severity}
    path, stored = _stored()
    parsers = {"on_error": _on_error, "ignore": _ignore, "severity": _severity}
    values: dict[str, Any] = {}
    for key, parse in parsers.items():
        if given[key] is not None:
            values[key] = parse(given[key])
        elif key in stored:
            try:
                values[key] = parse(stored[key])
            except ValueError as error:
                raise ValueError(f"{path}: [tool.trainguard]: {error}") from None
    return Settings(**values)


def live_guard_enabled() -> bool:
    value = os.environ.get("TRAINGUARD", "")
    if value.strip().lower() not in _SWITCH:
        raise ValueError(f"TRAINGUARD must be 'on' or 'off', not {value!r}")
    return _SWITCH[value.strip().lower()]


def _stored() -> tuple[Path | None, dict[str, Any]]:
    here = Path.cwd()
    path = next((p for folder in (here, *here.parents) if (p := folder / "pyproject.toml").is_file()), None)
    if path is None:
        return None, {}
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig")).get("tool", {}).get("trainguard", {})
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"{path} cannot be read for [tool.trainguard]: {error}") from None
    if not isinstance(table, dict):
        raise ValueError(f"{path}: tool.trainguard must be a table")
    for key in table.keys() - set(_KEYS):
        raise ValueError(f"{path}: [tool.trainguard] has no setting {key!r}; the settings are {', '.join(_KEYS)}")
    return path, table


def _on_error(value: Any) -> str:
    if value not in ("raise", "warn"):
        raise ValueError(f"on_error must be 'raise' or 'warn', not {value!r}")
    return str(value)


def _ignore(value: Any) -> frozenset[str]:
    if not isinstance(value, Iterable):
        raise ValueError(f"ignore must be a list of rule ids or families, not {value!r}")
    ids: set[str] = set()
    for name in [value] if isinstance(value, str) else value:
        matches = {rule.id for rule in catalogue().values() if name in (rule.id, rule.family)}
        if not matches:
            raise unknown_rule(str(name), {*catalogue(), *families()})
        ids |= matches
    return frozenset(ids)


def _severity(value: Any) -> dict[str, Severity]:
    if not isinstance(value, Mapping):
        raise ValueError(f"severity must map rule ids to levels, not {value!r}")
    for name, level in value.items():
        if name not in catalogue():
            raise unknown_rule(str(name), catalogue())
        if level not in SEVERITIES:
            raise ValueError(f"the severity of {name!r} must be one of {', '.join(SEVERITIES)}, not {level!r}")
    return dict(value)
