"""Names ranks in a message."""

from collections.abc import Sequence

_SHOWN = 8


def listed(ranks: Sequence[int]) -> str:
    more = f" and {len(ranks) - _SHOWN:,} more" if len(ranks) > _SHOWN else ""
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks[:_SHOWN]))}{more}"
