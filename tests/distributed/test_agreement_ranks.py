import json

import pytest
import torch

from tests.distributed.launch import launch
from trainguard.distributed.consistency import SLOTS
from trainguard.distributed.sync import StepFlags

DIVERGED, SHARED, TWICE, LAUNCH = "replicas-diverged", "ranks-share-data", "data-sharded-twice", "launch-mismatch"


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    result = launch("tests/distributed/agreement_ranks.py", folder, ranks=3, timeout=200)
    assert result.returncode == 0, result.stdout
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(3)]


def found(ranks, case, *rules, stopped=False):
    """Rank 0's record and its last finding, once all ranks are seen to have ended alike."""
    if case in ("fsdp", "fsdp unprepared") and not hasattr(torch.cpu.Stream, "record_event"):
        pytest.skip("this torch cannot run FSDP on CPUs")
    for rank in ranks:
        assert [finding["rule"] for finding in rank[case]["findings"]] == list(rules)
        assert rank[case]["stopped"] == stopped
        assert rank[case].get("updates") == ranks[0][case].get("updates")
    return ranks[0][case], ranks[0][case]["findings"][-1] if rules else None


def test_a_healthy_step_is_unchanged_and_costs_one_vote(ranks):
    assert ranks[0]["unchanged"]
    short, long = ranks[0]["traffic"]
    assert len(long) - len(short) == 4
    assert long.count(1 + len(vars(StepFlags())) + SLOTS) == 7


def test_one_bit_on_one_rank_is_named_within_20_steps(ranks):
    record, finding = found(ranks, "nudged", DIVERGED, stopped=True)
    assert (finding["location"], finding["ranks"], finding["count"]) == ("head.bias", [1], 1)
    assert finding["evidence"]["differing"] == 1
    assert record["updates"] + 1 == finding["step"] <= 2 + 18


def test_a_forward_pass_that_bypasses_ddp_is_stopped(ranks):
    _, finding = found(ranks, "bypassed", DIVERGED, stopped=True)
    assert (finding["location"], finding["ranks"], finding["step"]) == ("words.weight", [0, 1, 2], 3)
    assert ".module" in finding["fix"]
    record, finding = found(ranks, "bypassed, warning", DIVERGED)
    assert (record["equal"], record["updates"], finding["count"]) == (False, 6, 1)


@pytest.mark.parametrize(
    ("case", "cause"),
    [("nudged", "changed"), ("bypassed", "bypassed"), ("own gradient", "gradients"), ("cast", "moved")],
)
def test_the_cause_of_a_drift_is_named(ranks, case, cause):
    assert found(ranks, case, DIVERGED, stopped=True)[1]["evidence"]["cause"] == cause


def test_drift_in_a_loop(ranks):
    _, finding = found(ranks, "loop nudged", DIVERGED, stopped=True)
    assert (finding["location"], finding["ranks"]) == ("up.bias", [2])
    _, finding = found(ranks, "frozen", DIVERGED)
    assert (finding["location"], finding["severity"], finding["count"]) == ("frozen", "warning", 1)


@pytest.mark.parametrize("case", ["on_error", "ignore"])
def test_ranks_with_different_settings_stop_together(ranks, case):
    record, _ = found(ranks, case, LAUNCH, DIVERGED, stopped=True)
    assert record["findings"][0]["location"] == f"trainguard's {case}"


def test_a_failure_of_the_guard_on_one_rank_leaves_the_others_comparing(ranks):
    record, finding = found(ranks, "broken", DIVERGED, stopped=True)
    assert finding["ranks"] == [1, 2]
    assert DIVERGED in record["skipped"]


@pytest.mark.parametrize(
    ("case", "sharing"),
    [("unprepared", [0, 1, 2]), ("loop unprepared", [0, 1, 2]), ("fsdp unprepared", [0, 1, 2]), ("two share", [0, 1])],
)
def test_shared_batches(ranks, case, sharing):
    _, finding = found(ranks, case, SHARED)
    assert (finding["ranks"], finding["count"]) == (sharing, 1)


@pytest.mark.parametrize(
    "case",
    [
        "presplit",
        "sampler twice",
        "list twice",
        "table twice",
        "stream twice True",
        "stream twice False",
        "files twice",
    ],
)
def test_data_split_twice_loses_two_rows_in_three(ranks, case):
    record, finding = found(ranks, case, TWICE)
    assert finding["evidence"]["ways"] == 3
    assert case == "presplit" or record["rows"] == 24


@pytest.mark.parametrize("case", ["own sampler", "own stream", "table", "stream True", "stream False", "fsdp"])
def test_data_split_once_is_quiet_and_whole(ranks, case):
    assert found(ranks, case)[0]["rows"] == 72


@pytest.mark.parametrize("case", ["loop", "padded", "all alike"])
def test_look_alikes_are_judged_and_quiet(ranks, case):
    record, _ = found(ranks, case)
    assert record["equal"]
    assert not {DIVERGED, SHARED} & set(record["skipped"])


def test_a_custom_stream_is_skipped(ranks):
    assert TWICE in found(ranks, "opaque stream")[0]["skipped"]
    assert TWICE not in found(ranks, "stream True")[0]["skipped"]


def test_replicas_that_are_meant_to_differ_are_quiet(ranks):
    assert not found(ranks, "ignored parameter")[0]["equal"]
    assert DIVERGED in found(ranks, "local sgd")[0]["skipped"]
    record, _ = found(ranks, "own hook")
    assert DIVERGED in record["skipped"]
    assert not record["equal"]
    assert {DIVERGED, SHARED} <= set(found(ranks, "tensor parallel")[0]["skipped"])


def test_runs_that_are_not_what_was_launched(ranks):
    if ranks[0]["joins without LOCAL_RANK"]:  # As an older accelerate does.
        found(ranks, "alone")
    else:
        assert found(ranks, "alone", LAUNCH, stopped=True)[1]["evidence"] == {"launched": 3, "joined": 1}
    assert found(ranks, "fsdp asked", LAUNCH)[1]["evidence"]["asked"] == "FSDP"
    record, finding = found(ranks, "unwrapped", LAUNCH)
    assert not record["equal"]
    assert "independent copies" in finding["message"]
    record, finding = found(ranks, "steps", LAUNCH, stopped=True)
    assert (record["updates"], finding["evidence"]) == (0, {"ranks_by_value": {"4": [0, 1], "5": [2]}})
