"""Lists, sizes and paths in the messages and the evidence of findings."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

KEPT = 20


def some(names: Sequence[Any], shown: int = 3) -> str:
    return ", ".join(map(str, names[:shown])) + (f" and {len(names) - shown:,} more" if len(names) > shown else "")


def listed(ranks: Sequence[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {some(ranks, 8)}"


def fix_first(rule: str) -> str:
    """Why a rule that runs the model is not checked."""
    return f"fix {rule} first, as it can make the forward pass fail"


def fields_of(fact: Any, *names: str) -> dict[str, Any]:
    """Fields of a fact as evidence, which has lists for tuples, as it does once it has been through JSON."""
    return {name: list(value) if isinstance(value := getattr(fact, name), tuple) else value for name in names}


def in_bytes(size: float) -> str:
    unit, name = next(
        ((1 << power, name) for power, name in ((30, "GiB"), (20, "MiB")) if size >= 1 << power), (1024, "KiB")
    )
    return f"{size / unit:,.1f} {name}"


def in_round_bytes(size: float) -> str:
    """For an estimate."""
    if size >= 999.5 * 2**20:
        return f"{size / 2**30:,.1f} GiB"
    number, unit = (size / 2**20, "MiB") if size >= 999.5 * 1024 else (size / 1024, "KiB")
    return f"{number:.{int(0 < number < 9.95)}f} {unit}"


def short_path(path: str | Path) -> str:
    """From the working directory, if it is inside that."""
    try:
        return str(Path(path).relative_to(Path.cwd()))
    except (ValueError, OSError):
        return str(path)
