"""Shared by the rules about rollouts."""

from trainguard.checks.rewards.facts import Rollouts
from trainguard.core.rule import Need

REWARD_FUNCTIONS = Need(lambda setup: setup.has_rewards, "the trainer calls no reward functions")

OPENING_ROUNDS = 5
"""A run that cannot learn gets its first finding after this many rounds."""
MIN_ROUNDS = 3
"""A shorter run is too short to conclude that something never happens in it."""
_MAX_QUOTED_CHARS = 160


def quoted(text: str) -> str:
    half = _MAX_QUOTED_CHARS // 2
    return repr(text if len(text) <= _MAX_QUOTED_CHARS else f"{text[:half]} ... {text[-half:]}")


def example(rollouts: Rollouts, index: int | None = None) -> str:
    """The last sentence of a message. Without an index, it quotes this rank's first completion."""
    return f"Example completion: {quoted(rollouts.text(rollouts.local_offset if index is None else index))}"


def describe_limit(rollouts: Rollouts) -> str:
    limit = rollouts.sampling.limit
    return f"the limit of {limit:,} tokens" if limit else "the length limit"
