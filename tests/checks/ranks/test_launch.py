"""The rules about ranks in a single process. tests/distributed has the runs with several."""

import pytest

from tests import kit

RULE = "launch-mismatch"


@pytest.mark.quick
@pytest.mark.parametrize("world_size", [None, "2"])
def test_a_process_that_has_not_joined_the_others(tmp_path, monkeypatch, world_size):
    built = kit.trainer(tmp_path, args={"max_steps": 1})
    if world_size:
        monkeypatch.setenv("WORLD_SIZE", world_size)
        monkeypatch.setenv("RANK", "0")
    report = kit.train(built, select=[RULE])
    if world_size:
        assert kit.only(report, RULE).evidence == {"launched": 2, "joined": 1}
    else:
        kit.quiet(report, RULE)


def test_one_process_cannot_stall(tmp_path):
    report = kit.train(kit.trainer(tmp_path, args={"max_steps": 1}), select=["rank-stalled"])
    assert {entry.rule: entry.reason for entry in report.not_applicable}["rank-stalled"] == "the run has one process"
