"""Many preference pairs have identical chosen and rejected tokens.

Why: such a pair has a loss of ln 2 and no gradient, whatever the model does. It happens when truncation ends both
answers before they differ, or when both columns were filled from the same source. The rule warns if at least 4 pairs
are identical and their share is above 5% by three standard deviations.

Example:
    DPOConfig(max_length=128)   # the answers share their first 200 tokens

Fix: raise `max_length`, shorten the prompts, or filter out the identical pairs.

Quiet for: an occasional identical pair; pairs that differ in an image.

Reports: https://github.com/huggingface/trl/issues/1311
"""

from dataclasses import dataclass

from trainguard.checks.labels.facts import Pairs
from trainguard.checks.labels.rules._tokens import quote
from trainguard.core.findings import MAX_ROWS
from trainguard.core.rule import DONE, Findings, Rule, Setup

# The share of identical pairs must be above the tolerated one by three standard deviations.
TOLERATED_SHARE, MIN_EQUAL_PAIRS = 0.05, 4


@dataclass
class Tally:
    pairs: int = 0
    equal: int = 0
    examples: tuple[int, ...] = ()


RULE = Rule(__name__, __doc__, "warning", state=Tally)


def judge(pairs: Pairs, setup: Setup, tally: Tally) -> Findings:
    # A pair that comes back in each epoch counts once.
    repeats = len(set(pairs.rows) & set(tally.examples))
    tally.pairs += len(pairs.equal) - repeats
    if not pairs.equal.any():
        return
    tally.equal += int(pairs.equal.sum()) - repeats
    tally.examples = tuple(dict.fromkeys(tally.examples + pairs.rows))[:MAX_ROWS]
    expected = TOLERATED_SHARE * tally.pairs
    if tally.equal >= max(MIN_EQUAL_PAIRS, expected + 3 * expected**0.5):
        yield RULE.warning(
            f"Chosen and rejected are the same tokens in {tally.equal} of {tally.pairs} pairs, so those pairs give no "
            f"gradient. One ends after {pairs.length} tokens in {quote(setup, pairs.ending)}",
            fix="Raise max_length so that truncation keeps the part where the answers differ, or filter out such pairs",
            rows=tally.examples,
            evidence={"pairs": tally.pairs, "equal": tally.equal},
        )
        yield DONE
