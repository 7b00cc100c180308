"""Shared by the rules about rollouts."""

from trainguard.checks.rewards.facts import Rollouts

OPENING_ROUNDS = 5
"""A run that cannot learn is told so after this many."""
FEWEST_ROUNDS = 3
"""A run that ends sooner is not judged by what it has never shown."""
_QUOTED = 160


def quoted(text: str) -> str:
    return repr(text if len(text) <= _QUOTED else f"{text[: _QUOTED // 2]} ... {text[-_QUOTED // 2 :]}")


def example(rollouts: Rollouts) -> str:
    return quoted(rollouts.text(rollouts.first_own))


def cut_at(rollouts: Rollouts) -> str:
    limit = rollouts.sampling.limit
    return f"the limit of {limit:,} tokens" if limit else "the length limit"
