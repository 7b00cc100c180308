"""ZeRO-2 and ZeRO-3 on two devices, in one launch: `make test-frameworks-deepspeed`."""

from importlib.util import find_spec

import pytest

from tests.gpu.stack_checks import FAULTS, OF_THE_CHECKPOINTS, OF_THE_FILES, OF_THE_UPDATE, ROWS_OF_RANK_1, Results

pytestmark = [
    pytest.mark.frameworks,
    pytest.mark.gpu,
    pytest.mark.skipif(find_spec("deepspeed") is None, reason="DeepSpeed is not installed"),
]
STAGES = ("zero2", "zero3")
both = pytest.mark.parametrize("stage", STAGES)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return Results(tmp_path_factory.mktemp("zero"), *STAGES)


@both
def test_a_healthy_run_is_unchanged_and_fully_checked(results, stage):
    replicas = {"replicas-diverged"} if stage == "zero2" else set()
    results.assert_healthy(stage, "healthy", OF_THE_UPDATE | OF_THE_FILES | OF_THE_CHECKPOINTS | replicas)
    results.assert_healthy(stage, "healthy_lora", {"new-tokens-frozen", *OF_THE_UPDATE, *OF_THE_CHECKPOINTS})


@both
@pytest.mark.parametrize(
    "case", ["healthy_in_float32", "healthy_offloaded", "healthy_resumed", "updates_kept_by_master_weights"]
)
def test_further_healthy_recipes(results, stage, case):
    results.assert_healthy(stage, case, {"weights-not-updating"})


def test_a_checkpoint_of_shards_alone_is_checked(results):
    results.assert_healthy("zero3", "healthy_with_only_shards", OF_THE_CHECKPOINTS)


def test_shards_that_a_callback_removes_raise_no_alarm(results):
    result = results.of("zero2", "healthy_without_its_shards")[0]
    assert (result["findings"], "checkpoint-incomplete" in result["checked"]) == ([], True)
    assert "elsewhere" in result["skipped"]["checkpoint-not-resumable"]


@both
def test_a_bad_id_stops_both_ranks(results, stage):
    results.assert_bad_id_is_named(stage)
    results.assert_bad_id_is_named(stage, "bad_id_in_float32")


@both
@pytest.mark.parametrize("case", FAULTS)
def test_a_fault_is_named(results, stage, case):
    results.assert_named(stage, case)


def test_the_replicas_of_zero_2_are_compared(results):
    results.assert_drift_is_named("zero2")


def test_a_nan_that_deepspeed_would_apply_is_stopped_before_its_update(results):
    assert not any(rank["sound"] for rank in results.of("zero2", "nan_gradient_unguarded"))
    results.assert_nan_is_stopped("zero2")


def test_a_step_that_deepspeed_skips_by_itself_is_named_and_stops_nothing(results):
    assert all(rank["sound"] for rank in results.of("zero3", "nan_gradient_unguarded"))
    assert results.finding("zero3", "nan_loss", stops=False)[:4] == ("nonfinite-update", 3, [1], ROWS_OF_RANK_1)
    assert results.finding("zero3", "nan_gradient", stops=False)[:3] == ("nonfinite-update", 3, [0, 1])


@both
def test_in_float32_both_stages_skip_it(results, stage):
    for *guarded, plain in results.of(stage, "nan_in_float32"):
        assert plain == {"error": None, "sound": True}
        for run in guarded:
            assert (run["stopped"], run["sound"], run["findings"][0][0]) == (False, True, "nonfinite-update")


def test_an_overflow_under_a_loss_scale_raises_no_alarm(results):
    for rank in results.of("zero2", "nan_in_float16"):
        assert (rank["findings"], rank["sound"], "nonfinite-update" in rank["checked"]) == ([], True, True)


@both
def test_shared_weights_are_an_error_only_where_saving_fails(results, stage):
    results.assert_shared_weights_are_judged(stage, saving_fails=stage == "zero3")


@both
def test_what_a_checkpoint_lacks_is_named(results, stage):
    assert results.finding(stage, "head_left_out_of_the_checkpoint", stops=False)[0] == "checkpoint-incomplete"
    # Only ZeRO-2 has written the whole weights beside its shards.
    rule = "checkpoint-not-resumable" if stage == "zero2" else "checkpoint-incomplete"
    assert results.finding(stage, "a_folder_for_each_rank", stops=False)[0] == rule
    assert "only 1 of 2 ranks" in results.of(stage, "a_folder_for_each_rank")[0]["messages"][0]
