"""DDP and FSDP2 on two devices. tests/frameworks/test_deepspeed.py has the same cases for ZeRO."""

import pytest
import torch

from tests import emulated_cuda, kit
from tests.gpu.stack_checks import FAULTS, OF_THE_CHECKPOINTS, OF_THE_FILES, OF_THE_UPDATE, Results

has_one_gpu = not emulated_cuda.is_installed() and torch.cuda.device_count() == 1
pytestmark = [pytest.mark.gpu, kit.needs_transformers_5, pytest.mark.skipif(has_one_gpu, reason="needs two GPUs")]
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    ddp = "ddp:bad_id,one_rank_changes_a_weight,memory_of_naming_a_drift,healthy_briefly"
    return Results(tmp_path_factory.mktemp("few"), ddp, "fsdp2:healthy,bad_id,not_loaded")


@pytest.fixture(scope="module")
def every(tmp_path_factory):
    return Results(tmp_path_factory.mktemp("every"), "ddp:healthy", "fsdp2")


def test_a_healthy_run_is_unchanged_and_fully_checked(few):
    few.assert_healthy("ddp", "healthy_briefly", {"replicas-diverged"})
    few.assert_healthy("fsdp2", "healthy", OF_THE_UPDATE | OF_THE_FILES | OF_THE_CHECKPOINTS)


@pytest.mark.parametrize("stack", ["ddp", "fsdp2"])
def test_a_bad_id_stops_both_ranks(few, stack):
    few.assert_bad_id_is_named(stack)


def test_a_drift_is_named_without_a_copy_of_the_gradients(few):
    few.assert_drift_is_named("ddp")
    assert few.of("ddp", "memory_of_naming_a_drift") == [{"peak": 0, "left out": ["lm_head.weight"]}] * 2


def test_sharding_does_not_hide_which_weights_were_loaded(few):
    few.assert_named("fsdp2", "not_loaded")


@slow
def test_further_healthy_recipes(every):
    every.assert_healthy("ddp", "healthy", OF_THE_UPDATE | OF_THE_FILES | OF_THE_CHECKPOINTS)
    every.assert_healthy("fsdp2", "healthy_lora", {"new-tokens-frozen", "tied-weights-broken", *OF_THE_CHECKPOINTS})
    every.assert_healthy("fsdp2", "healthy_with_only_shards", OF_THE_UPDATE | OF_THE_CHECKPOINTS)
    every.assert_healthy("fsdp2", "healthy_resumed")
    every.assert_healthy("fsdp2", "updates_kept_by_master_weights", {"weights-not-updating"})


@slow
def test_a_sharded_resume_is_compared_with_its_record(every):
    (message,) = every.of("fsdp2", "resumed_with_another_rate")[0]["messages"]
    assert message.startswith("The resume ignores learning_rate")


@slow
@pytest.mark.parametrize("case", FAULTS)
def test_a_fault_is_named_under_fsdp2(every, case):
    every.assert_named("fsdp2", case)


@slow
def test_a_nan_is_stopped_under_fsdp2(every):
    every.assert_nan_is_stopped("fsdp2")


@slow
def test_a_sharded_state_dict_is_compared_with_the_model(every):
    assert every.finding("fsdp2", "head_left_out_of_the_checkpoint", stops=True)[0] == "checkpoint-incomplete"
    assert "lm_head.weight" in every.of("fsdp2", "head_left_out_of_the_checkpoint")[0]["messages"][0]
    assert every.finding("fsdp2", "a_folder_for_each_rank", stops=False)[0] == "checkpoint-incomplete"
    assert "__1_0.distcp is missing" in every.of("fsdp2", "a_folder_for_each_rank")[0]["messages"][0]


@slow
def test_only_what_fsdp2_will_fail_to_write_stops_the_run(every):
    assert every.finding("fsdp2", "final_save_would_fail", stops=False)[0] == "save-would-fail"
    every.assert_shared_weights_are_judged("fsdp2", saving_fails=False)
