"""The table of stacks fails for each target that is missed, on whichever rank."""

import pytest

from benchmarks import stacks

SOUND = {
    "differences": [],
    "stopped": [["token-id-out-of-range", [stacks.BAD_ROW]]],
    "syncs": [11, 12],
    "peak": [4096, 4096],
    "verdict": "pass",
    "alarms": [],
    "skipped": {"eval-would-fail": "", "save-would-fail": ""},
}


@pytest.mark.parametrize(
    ("change", "miss"),
    [
        ({"differences": ["losses"]}, "changes the losses"),
        ({"stopped": []}, "rank 1 is not stopped"),
        ({"syncs": [11, 13]}, "2 more syncs"),
        ({"peak": [4096, 4608]}, "512 bytes higher"),
        ({"verdict": "incomplete"}, "'incomplete'"),
        ({"skipped": {"replicas-diverged": ""}}, "3 rules are skipped"),
        ({"skipped": {"label-shift": ""}}, "label-shift is skipped"),
        ({"skipped": {"nonfinite-update": ""}}, "nonfinite-update is skipped"),
    ],
)
def test_a_missed_target_is_named(change, miss):
    assert list(stacks.misses([SOUND, SOUND])) == []
    assert any(miss in each for each in stacks.misses([SOUND, SOUND | change]))


@pytest.mark.slow
@pytest.mark.gpu
def test_one_process_meets_the_targets(capsys):
    stacks.main(["one"])
    assert "| One process | yes | 1 of 1" in capsys.readouterr().out
