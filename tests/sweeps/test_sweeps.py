import os

import pytest

from sweeps import architectures, perturb, planted, tiny
from sweeps.faults import FAULTS
from sweeps.runner import isolated
from tests import kit


@pytest.mark.parametrize("name", ["causal/mixtral", "masked/bert", "seq2seq/t5"])
def test_a_sound_architecture_trains_the_same_and_quietly(name):
    result = architectures.examine(name)
    assert (result["status"], result["alarms"], result["leaks"]) == ("unchanged", [], {})


@kit.needs_transformers_5  # Before it, FNet refuses an attention mask.
def test_perturbation_finds_the_padding_that_fnet_mixes_in():
    small = tiny.shrink("masked/fnet")
    sizes = perturb.leaks(small.model(), small.task, small.batch())
    assert sizes["padding-leak"] > perturb.TOLERANCE > sizes["cross-row-leak"]


def test_a_plant_is_caught_and_then_undone():
    small = tiny.shrink("causal/llama")
    before = perturb.logits(small.model(attn_implementation="eager"), small.batch())
    assert planted.attempt(small, FAULTS["softmax over the batch"]) == {"outcome": "caught"}
    assert perturb.logits(small.model(attn_implementation="eager"), small.batch()).equal(before)


def test_a_plant_without_effect_is_not_counted():
    assert planted.attempt(tiny.shrink("causal/mamba"), FAULTS["softmax over the batch"]) == {"outcome": "not planted"}


def test_a_job_that_dies_is_a_result():
    assert isolated(lambda name: os._exit(1), "causal/llama")["reason"] == "the process died"
