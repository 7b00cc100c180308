"""Lists of tensor names in messages."""

SHOWN = 3
KEPT = 20


def some(names: tuple[str, ...]) -> str:
    return ", ".join(names[:SHOWN]) + (f" and {len(names) - SHOWN:,} more" if len(names) > SHOWN else "")
