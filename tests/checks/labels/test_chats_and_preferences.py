"""Chat and preference data from which the model cannot learn."""

import pytest

from tests import kit
from tests.checks.rewards import runs
from tests.checks.rewards.runs import chats, dpo, sft, turn, warning


def swapped(rows):
    return [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in rows]


BUILDS = {
    "no assistant turn": lambda folder: sft(folder, chats([])),
    "an empty answer": lambda folder: sft(folder, chats(turn("assistant", " "))),
    "prefers the opposite": lambda folder: dpo(folder, runs.pairs() + swapped(runs.pairs()), max_steps=1),
    "labelled desirable": lambda folder: dpo(folder, runs.thumbs(lambda at: True), method="KTO", max_steps=1),
    "desirable (1, -1)": lambda folder: dpo(folder, runs.thumbs(lambda at: 1 - at % 2 * 2), method="KTO", max_steps=1),
    "one bad row": lambda folder: sft(folder, chats([])[:1] + chats(turn("assistant", "w9"))),
    "a few disagreements": lambda folder: dpo(folder, runs.pairs() + swapped(runs.pairs()[:4]), max_steps=1),
    "imbalance": lambda folder: dpo(folder, runs.thumbs(lambda at: at < 30), method="KTO", max_steps=1),
}


@kit.both_ways
@pytest.mark.parametrize("name", BUILDS)
def test_degenerate_rows(tmp_path, mode, name):
    if runs.TRL_0 and name in ("prefers the opposite", "a few disagreements", "desirable (1, -1)"):
        pytest.skip("this TRL keeps no text of its pairs, and trains on neither of those labels")
    report = kit.judged(BUILDS[name](tmp_path), mode)
    if name in ("one bad row", "a few disagreements", "imbalance"):
        kit.quiet(report, "labels-degenerate")
    else:
        assert name in warning(report, "labels-degenerate").message
