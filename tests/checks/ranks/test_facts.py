"""Each message and threshold of the ranks family, on hand-built facts."""

import pytest

from tests.checks.judging import assert_quiet, found
from trainguard.checks.ranks.facts import (
    ConfigMismatch,
    DoubleSplit,
    Drift,
    Launch,
    SharedBatch,
    Stall,
    UnguardedRanks,
    UnjoinedDrift,
)
from trainguard.core.facts.setup import Setup

PLAIN_LOOP = Setup(plain_loop=True)
WEIGHT = "model.layers.0.mlp.up_proj.weight"


def assert_says(finding, severity, start, *parts):
    assert (finding.severity, finding.message[: len(start)]) == (severity, start)
    assert [part for part in parts if part not in f"{finding.message} {finding.fix}"] == []


@pytest.mark.parametrize(
    ("split", "effect", "fix"),
    [
        (DoubleSplit("sampler", 4), "skips 75% of the rows", "Remove the DistributedSampler"),
        (DoubleSplit("stream", 4, dispatched=True), "loads only rank 0's share", "Remove split_dataset_by_node"),
        (DoubleSplit("rows", 2, ranks=(0, 1)), "skips 50% of the rows", "Give every rank the whole dataset"),
    ],
)
def test_data_that_is_split_twice(split, effect, fix):
    assert_says(found("data-sharded-twice", split), "warning", "The data is split across ranks twice", effect, fix)


LAUNCH = "launch-mismatch"


@pytest.mark.parametrize(
    ("by_launcher", "setup", "severity", "fix"),
    [
        (True, None, "error", "LOCAL_RANK"),
        (False, None, "warning", "torchrun"),
        (True, PLAIN_LOOP, "error", "init_pro"),
    ],
)
def test_processes_that_have_not_joined(by_launcher, setup, severity, fix):
    finding = found(LAUNCH, Launch(4, by_launcher, 1, None, "NO"), setup=setup)
    assert_says(finding, severity, "Training is not distributed: 4 processes were launched", fix)


@pytest.mark.parametrize("launch", [Launch(1, False, 1, None, "NO"), Launch(4, True, 4, None, "MULTI_GPU")])
def test_a_launch_that_is_in_effect_is_quiet(launch):
    assert_quiet(LAUNCH, launch)


@pytest.mark.parametrize(
    ("fact", "severity", "start"),
    [
        (Launch(2, True, 2, "FSDP", "MULTI_CPU"), "warning", "FSDP was requested but is not in effect"),
        (UnguardedRanks(0, 8), "warning", "trainguard is on for only some ranks"),
        (
            ConfigMismatch("learning_rate", {2e-5: (0, 1, 2), 1e-4: (3,)}),
            "warning",
            "The ranks differ in learning_rate",
        ),
        (
            ConfigMismatch("remaining steps", {500: (0,), 501: (1,)}),
            "error",
            "The ranks differ in the number of remaining steps: 500 on rank",
        ),
    ],
)
def test_other_differences_from_the_launch(fact, severity, start):
    assert_says(found(LAUNCH, fact), severity, start)


@pytest.mark.parametrize(("setup", "wrapper"), [(None, "accelerator.prepare"), (PLAIN_LOOP, "DistributedDataParallel")])
def test_a_model_that_was_never_wrapped(setup, wrapper):
    finding = found(LAUNCH, UnjoinedDrift(Drift((WEIGHT, "lm_head.weight"), 290, ((0,), (1,)), True)), setup=setup)
    assert_says(finding, "warning", "The ranks train independent copies", f"model = {wrapper}(model)")


def test_a_stalled_rank():
    stack = ("train.py:80 in main", "data.py:31 in __getitem__")
    with_stack = found("rank-stalled", Stall((1,), 1, 120.4, 1800, stack, "data.py:31"))
    assert_says(with_stack, "warning", "Rank 1 has stalled: another rank has been waiting", "120 s", stack[-1])
    silent = found("rank-stalled", Stall((4, 5, 6, 7), 4, 120.4, 1800, (), None))
    assert_says(silent, "warning", "Rank 4 and 3 more have stalled: 4 ranks have", "does not respond", "py-spy")


SHARED = "ranks-share-data"


def shared(turns, rows=4, digest=None):
    return [SharedBatch(1, turn, digest or 1000 + turn, rows, (0, 1)) for turn in turns]


@pytest.mark.parametrize(("setup", "fix"), [(None, "Pass the loader to accelerator"), (PLAIN_LOOP, "Split the loader")])
def test_ranks_that_share_two_batches_and_eight_rows(setup, fix):
    assert found(SHARED, *shared(range(2))).evidence == {"batches": 2, "rows": 8}
    finding = found(SHARED, *shared(range(6)), setup=setup)
    assert_says(finding, "warning", "Ranks 0, 1 train on the same data", fix)
    assert finding.count == 1


@pytest.mark.parametrize(
    "batches",
    [shared([0], rows=64), shared(range(7), rows=1), shared([0, 2, 4]), shared(range(6), digest=5)],
    ids=["one batch", "seven rows", "not consecutive", "rows that are all alike"],
)
def test_batches_that_may_coincide_are_quiet(batches):
    assert_quiet(SHARED, *batches)


@pytest.mark.parametrize(
    ("cause", "text"),
    [
        ("bypassed", "bypassed the DDP wrapper"),
        ("moved", "after DDP wrapped the model"),
        ("gradients", "The gradients differ"),
        ("changed", "one rank has changed the weight"),
    ],
)
def test_replicas_that_have_diverged(cause, text):
    finding = found("replicas-diverged", Drift((WEIGHT,), 290, ((0, 1, 2), (3,)), True, cause))
    assert_says(finding, "error", f"The ranks no longer have the same model: parameter {WEIGHT} on rank 3", text)
    assert finding.ranks == (3,)


def test_a_frozen_parameter_that_differs_is_a_warning_and_a_tie_blames_both_ranks():
    finding = found("replicas-diverged", Drift((WEIGHT,), 290, ((0,), (1,)), False))
    assert_says(finding, "warning", "The ranks no longer have the same model: frozen parameter")
    assert finding.ranks == (0, 1)
