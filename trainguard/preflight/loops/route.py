"""How the parts of a loader's batch become the arguments of the model's call."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from typing import Any

from trainguard.compat.torch_.tensors import tensors_in, version

Place = tuple[Any, ...]
"""The keys and indices that lead from a batch to one of its parts."""
_MAX_DEPTH, _MAX_PARTS = 2, 64


@dataclass(frozen=True)
class Route:
    places: Mapping[str, Place]
    """By the argument's name."""
    is_whole: bool
    """Whether the call is `model(**batch)`."""

    @property
    def keeps_names(self) -> bool:
        return all(place == (name,) for name, place in self.places.items())

    def arguments(self, batch: Any) -> dict[str, Any]:
        found = {}
        for name, place in self.places.items():
            with suppress(LookupError, TypeError):  # An evaluation's batches may have other parts.
                found[name] = reduce(getitem, place, batch)
        return found


class Handed:
    """A batch as a loader has handed it to the loop.

    Its parts are compared by identity, as code that truncates or masks them may not change this one batch's values.
    """

    def __init__(self, loader: Any, batch: Any) -> None:
        self.loader, self.batch = loader, batch
        self._parts = {place: (part, _state(part)) for place, part in _parts(batch, ())}

    def route_to(self, arguments: Mapping[str, Any]) -> Route | None:
        """None unless each argument is a part of the batch, unmodified, or is the same for any batch."""
        places = {}
        for name, value in arguments.items():
            state = _state(value)
            same = [place for place, (part, then) in self._parts.items() if part is value and then == state]
            if (name,) in same or (same and not _is_option(value)):
                places[name] = (name,) if (name,) in same else same[0]
            elif not _is_option(value):
                return None
        columns = {place[0]: place for place in self._parts if len(place) == 1}
        return Route(places, places == columns) if places else None


def _is_option(value: Any) -> bool:
    """An integer may be a length or a count that was taken from the batch."""
    return isinstance(value, bool | float | str | None)


def _state(part: Any) -> list[tuple[int, int]]:
    return [(id(tensor), version(tensor)) for tensor in tensors_in(part)]


def _parts(value: Any, place: Place) -> Iterator[tuple[Place, Any]]:
    yield place, value
    if len(place) < _MAX_DEPTH and isinstance(value, Mapping | tuple | list) and len(value) <= _MAX_PARTS:
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _parts(part, (*place, key))
