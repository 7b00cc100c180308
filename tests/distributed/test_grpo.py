import json

import pytest

from tests.distributed.launch import launch


@pytest.mark.slow
def test_rewards_are_pooled_over_the_ranks_and_a_failure_on_one_ends_both(tmp_path):
    pytest.importorskip("trl")
    result = launch("tests/distributed/grpo_ranks.py", tmp_path, ranks=2)
    assert result.returncode != 0 and "error[reward-function-fails]" in result.stdout, result.stdout
    seen = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2)]
    assert seen == [{"pooled": True, "constant": [["reward-constant", 6]]}] * 2
