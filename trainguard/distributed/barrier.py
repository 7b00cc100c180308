"""After a failure that all ranks have probably seen: finds out whether they have, without risking a hang."""

from contextlib import suppress
from datetime import timedelta

from trainguard.distributed.group import Ranks

# Ranks that share a gradient norm come within moments of each other.
PATIENCE = timedelta(seconds=10)


def barrier_with_timeout(ranks: Ranks, occasion: str) -> bool:
    """Whether every rank calls this for the occasion in time. All that call get the same answer."""
    if ranks.size == 1:
        return False
    store, answer = ranks.store, f"meeting/{occasion}/answer"
    try:
        everyone = store.add(f"meeting/{occasion}/present", 1) == ranks.size
        if not everyone:
            with suppress(RuntimeError):
                store.wait([answer], PATIENCE)
        return bool(store.compare_set(answer, "", "all" if everyone else "some") == b"all")
    except RuntimeError:
        return False  # The store has gone down with its rank.
