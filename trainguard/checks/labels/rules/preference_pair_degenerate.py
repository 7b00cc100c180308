"""Chosen and rejected are the same tokens in a real share of the pairs.

Why: such a pair has a loss of ln 2 and no gradient, whatever the model does. It happens when the length limit cuts
both answers before they part, or when both columns were filled from one.

Example:
    DPOConfig(max_length=128)   # the answers share their first 200 tokens

Fix: raise `max_length`, shorten the prompts, or filter out the equal pairs.

Quiet for: a stray pair, and pairs that differ in an image.

Reports: https://github.com/huggingface/trl/issues/1311
"""

from dataclasses import dataclass

from trainguard.checks.labels.facts import Pairs
from trainguard.checks.labels.rules._tokens import spell
from trainguard.core.findings import MAX_ROWS
from trainguard.core.rule import Findings, Rule, Setup

# A real share: one that is above a twentieth by three standard deviations, and more than a handful of pairs.
STRAY_SHARE, FEWEST_PAIRS = 0.05, 4


@dataclass
class Tally:
    pairs: int = 0
    equal: int = 0
    examples: tuple[int, ...] = ()
    told: bool = False


RULE = Rule(__name__, __doc__, "warning", state=Tally)


def judge(pairs: Pairs, setup: Setup, tally: Tally) -> Findings:
    # A stray pair that comes back each epoch is still one pair.
    again = len(set(pairs.rows) & set(tally.examples))
    tally.pairs += len(pairs.equal) - again
    if tally.told or not pairs.equal.any():
        return
    tally.equal += int(pairs.equal.sum()) - again
    tally.examples = tuple(dict.fromkeys(tally.examples + pairs.rows))[:MAX_ROWS]
    expected = STRAY_SHARE * tally.pairs
    if tally.equal >= max(FEWEST_PAIRS, expected + 3 * expected**0.5):
        tally.told = True
        yield RULE.warning(
            f"in {tally.equal} of {tally.pairs} pairs, chosen and rejected reach the model as the same tokens, so they "
            f"teach nothing; one ends after {pairs.length} tokens in {spell(setup, pairs.ending)}",
            fix="raise max_length so that the answers part before they are cut, or filter out the equal pairs",
            rows=tally.examples,
            evidence={"pairs": tally.pairs, "equal": tally.equal},
        )
