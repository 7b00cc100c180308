"""The ranks pool their counts."""

import json

import pytest

from tests.distributed.launch import launch


@pytest.mark.slow
def test_the_results_cover_all_ranks_rows_once(tmp_path):
    result = launch("tests/distributed/result_ranks.py", tmp_path)
    assert result.returncode == 0, result.stdout
    first, second = (json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2))
    for name in ("classifier", "shuffled", "language"):
        assert first[name] == second[name]
    assert first["classifier"]["eval"] == [301, pytest.approx(first["accuracy"], abs=1e-4)]
    assert first["classifier"]["train"][0] == 8 * 2 * 2 * 12
    assert first["shuffled"]["loud"] == ["no-better-than-baseline"]
    assert first["language"]["train"][1] == pytest.approx(first["language"]["eval"][1], abs=0.3)
    assert first["loop"]["eval"] == second["loop"]["eval"] and first["loop"]["eval"][0] == 301
    assert first["classifier"]["loud"] == first["language"]["loud"] == first["loop"]["loud"] == []
