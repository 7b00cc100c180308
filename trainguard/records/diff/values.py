"""The differences found so far, and the comparison of plain values."""

from collections.abc import Iterator, Mapping
from typing import Any

from trainguard.core.differences import Difference, Section

_DEEPEST = 4


class Found(list[Difference]):
    def add(self, section: Section, name: str, a: Any, b: Any, note: str = "", *, after: str | None = None) -> None:
        """Equal values add nothing. `after` is the name of the change that explains this one."""
        if not same(a, b):
            self.append(Difference(section, name, a, b, note, after))

    def cause(self, *names: str) -> str | None:
        """The first of these that differs, or the change that it follows from."""
        causes = {each.name: each.follows_from or each.name for each in self}
        return next((causes[name] for name in names if name in causes), None)


def same(a: Any, b: Any) -> bool:
    """NaN equals NaN here."""
    return bool(a == b or (a != a and b != b))


def changed_values(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Each name with its two values. One that only one side has is left out, as library versions differ in those."""
    return ((name, value, new[name]) for name, value in old.items() if name in new and not same(value, new[name]))


def flattened(values: Mapping[str, Any], depth: int = 0) -> dict[str, Any]:
    """Nested settings by dotted names."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, dict) and value and depth < _DEEPEST:
            flat |= {f"{name}.{key}": item for key, item in flattened(value, depth + 1).items()}
        else:
            flat[name] = value
    return flat
