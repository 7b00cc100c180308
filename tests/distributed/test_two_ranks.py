import json

import pytest

from tests.distributed.launch import launch

SCRIPT = "tests/distributed/two_ranks.py"


def test_healthy_runs_are_unchanged_and_both_ranks_stop_at_the_same_step(tmp_path):
    result = launch(SCRIPT, tmp_path)
    assert result.returncode == 0, result.stdout
    first, second = (json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2))
    assert first == second
    for loading in ("sharded", "dispatched"):
        assert first[f"{loading} id"] == ["token-id-out-of-range", [21], 3, 2]
        assert first[f"{loading} none"] == ["batch-build-failed", [21], 3, 2]
    assert first["eval"] == [[1], [21]]


@pytest.mark.parametrize(
    ("fault", "rule", "where"),
    [("id", "token-id-out-of-range", "step 3, rank 1, train row 21"), ("view", "noncontiguous-view", "step 3, rank 1")],
)
def test_a_fault_on_one_rank_gives_one_diagnosis_and_a_failed_exit(tmp_path, fault, rule, where):
    result = launch(SCRIPT, tmp_path, fault)
    assert result.returncode != 0
    assert result.stdout.count(f"error[{rule}]") == 1, result.stdout
    assert where in result.stdout
    assert "[rank0]" not in result.stdout
    assert "[rank1]" not in result.stdout
    report = json.loads((tmp_path / "_trainguard" / "report.json").read_text())
    assert (report["verdict"], report["findings"][0]["ranks"]) == ("fail", [1])
