"""Every way to train on two ranks, in one launch."""

import json

import pytest

from tests.distributed.launch import launch
from tests.distributed.strategy_ranks import BAD_ROW, PARAMETER

pytest.importorskip("transformers", minversion="5.27")
pytestmark = pytest.mark.slow

ROWS_OF_RANK_1 = [20, 21, 22, 23]
HEALTHY = [
    *("fsdp2", "fsdp2 long", "fsdp2 evaluation", "fsdp2 saving", "fully_shard", "fully_shard unclipped"),
    *("ddp", "split", "uneven", "uneven unfilled", "stream", "stream sharded", "evaluation", "resume", "sft", "loop"),
    *("tp loop", "tp planned", "fsdp1", "fsdp1 flat"),
]


def recorded(script, folder):
    result = launch(script, folder)
    assert result.returncode == 0, result.stdout
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]


def assert_healthy(ranks, case):
    for results in ranks:
        result = results[case]
        assert (result.get("same"), result.get("loud"), result.get("verdict")) == (True, [], "pass"), result
        assert result["batches"] > 0


def diagnosis(ranks, case):
    """The one finding that both ranks raised, with their weights still sound."""
    seen = []
    for results in ranks:
        assert results[case].get("sound"), results[case]
        ((rule, step, blamed, rows, location),) = results[case]["findings"]
        seen.append((rule, step, blamed, sorted(set(rows)), location))
    assert seen[0] == seen[1]
    return seen[0]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return recorded("tests/distributed/strategy_ranks.py", tmp_path_factory.mktemp("strategies"))


@pytest.mark.parametrize("case", HEALTHY)
def test_a_healthy_run_equals_its_unguarded_twin(ranks, case):
    assert_healthy(ranks, case)


def test_the_guard_gathers_only_for_one_forward_pass_at_the_end(ranks):
    for results in ranks:
        plain, guarded = results["fsdp2 gathers"]
        assert len(plain) > 8
        assert guarded == plain + plain[:8]  # The whole and the shard of the embedding, two layers and the head.


@pytest.mark.parametrize("strategy", ["fsdp2", "fully_shard", "split", "sft", "loop", "fsdp1", "fsdp1 flat"])
def test_a_bad_id_is_named_with_rank_and_row(ranks, strategy):
    assert diagnosis(ranks, f"{strategy} id") == ("token-id-out-of-range", 3, [1], [BAD_ROW], "model.embed_tokens")


@pytest.mark.parametrize("strategy", ["stream", "stream sharded"])
def test_a_bad_id_in_a_stream_is_named_with_its_rank(ranks, strategy):
    assert diagnosis(ranks, f"{strategy} id")[:3] == ("token-id-out-of-range", 3, [1])


@pytest.mark.parametrize("strategy", ["tp loop", "tp planned"])
def test_a_bad_id_that_all_ranks_read_is_named_once(ranks, strategy):
    assert diagnosis(ranks, f"{strategy} id")[:4] == ("token-id-out-of-range", 6, [0, 1], [BAD_ROW])


def test_a_sharded_embedding_returns_zeros_for_a_bad_id_without_the_guard(ranks):
    assert [results["tp harm"] for results in ranks] == [0, 0]


def test_a_bad_evaluation_row_is_named(ranks):
    assert diagnosis(ranks, "fsdp2 evaluation eval")[:4] == ("eval-would-fail", 1, [0, 1], [BAD_ROW])
    for results in ranks:
        ((rule, step, _, rows, _),) = results["evaluation eval"]["findings"]
        assert (rule, step, set(rows)) == ("eval-would-fail", 1, {BAD_ROW})


@pytest.mark.parametrize("strategy", ["fsdp2", "fully_shard", "ddp", "loop", "fsdp1"])
def test_a_nan_loss_is_blamed_on_its_rank_alone(ranks, strategy):
    assert diagnosis(ranks, f"{strategy} loss")[:4] == ("nonfinite-update", 3, [1], ROWS_OF_RANK_1)


@pytest.mark.parametrize("strategy", ["ddp", "loop"])
def test_a_nan_gradient_of_one_replica_is_named_with_rank_and_parameter(ranks, strategy):
    assert diagnosis(ranks, f"{strategy} gradient") == ("nonfinite-update", 3, [1], ROWS_OF_RANK_1, PARAMETER)


@pytest.mark.parametrize("strategy", ["fsdp2", "fully_shard", "fully_shard unclipped"])
def test_a_nan_from_rank_1_that_lands_in_the_shard_of_rank_0_is_not_blamed_on_rank_0(ranks, strategy):
    rule, step, blamed, _, location = diagnosis(ranks, f"{strategy} gradient")
    assert (rule, step, blamed, location) == ("nonfinite-update", 3, [0, 1], PARAMETER)
