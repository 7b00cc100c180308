"""The correct recipes and the unusual but correct code of the other tests, on a device and with hub kernels."""

import itertools

import pytest
import torch
import transformers as hf

import trainguard
from tests import kit
from tests.gpu import devices
from tests.gpu import kit as gpu
from tests.healthy.test_left_alone import TRAINERS, fresh
from tests.recipes import tiny

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.usefixtures("on_device", "deterministic")]

WRITTEN_FOR_THE_CPU = {
    "captioner_fed_a_frozen_dataclass",
    "codebook_initialised_by_the_first_batch",
    "gradient_cache_replaying_dropout",
    "gradient_surgery_against_a_replay_stream",
    "momentum_contrast_with_a_key_ring",
    "sampler_steered_by_the_latest_losses",
}


@pytest.fixture
def on_device(tmp_path, monkeypatch):
    """The kit's models are loaded from a checkpoint onto the device, and its Trainers train there."""
    model, arguments, numbers = kit.model, kit.arguments, itertools.count()

    def loaded(kind="llama", auto=hf.AutoModelForCausalLM, **config):
        (built := model(kind, auto, **config)).save_pretrained(folder := tmp_path / f"base-{next(numbers)}")
        net = auto.from_pretrained(folder, device_map="auto", attn_implementation=built.config._attn_implementation)
        torch.manual_seed(0)
        return net.train()

    monkeypatch.setattr(kit, "model", loaded)
    monkeypatch.setattr(kit, "arguments", lambda *args, **given: arguments(*args, **given | {"use_cpu": False}))


def added_memory(build, folder):
    """Also asserts that the run is unchanged and quiet."""
    outcomes, reports = [], []

    def train(name, how):
        built = build(fresh(folder / name))
        reports.append(how(built))
        random_state = torch.cuda.get_rng_state().tolist()
        outcomes.append((kit.outcome(built), getattr(built, "observed", tuple)(), random_state))

    plain = devices.peak_of(lambda: train("plain", lambda built: built.train()))
    guarded = devices.peak_of(lambda: train("guarded", lambda built: kit.train(built, **gpu.UNTRAINED)))
    assert outcomes[0] == outcomes[1]
    assert (reports[1].verdict, kit.loud(reports[1])) == ("pass", []), reports[1]
    return guarded - plain


@pytest.mark.parametrize("build", tiny.RECIPES.values())
def test_a_recipe(tmp_path, too_large_to_copy, build):
    assert added_memory(build, tmp_path) <= 0
    report = trainguard.check(build(fresh(tmp_path / "checked")), **gpu.UNTRAINED)
    assert (report.verdict, kit.loud(report)) == ("pass", []), report


@pytest.mark.parametrize("build", [case for case in TRAINERS if case.__name__ not in WRITTEN_FOR_THE_CPU])
def test_unusual_code(tmp_path, build):
    """Under a loss of the user's, the guard holds two copies of the batch's ids, of one block each here."""
    added = added_memory(build, tmp_path)
    assert added <= 2 * 512 or "thread" in build.__name__  # A second thread's allocations move the peak at random.
