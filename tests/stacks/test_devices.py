"""Accelerators other than CUDA: XLA (`make test-xla`), MPS, and torch's lazy tensors, which have no address either."""

import importlib.util

import pytest
import torch

import trainguard
from tests import kit
from trainguard.compat.transformers_.saving import memory_of
from trainguard.inspection.randomness import randomness_kept
from trainguard.tracing.writes import overlap

HAS_XLA = importlib.util.find_spec("torch_xla") is not None
XLA = pytest.param("xla", marks=pytest.mark.skipif(not HAS_XLA, reason="needs torch_xla"))
MPS = pytest.param("mps", marks=pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs MPS"))


@pytest.fixture
def device(request):
    if request.param == "xla":
        importlib.import_module("torch_xla.core.xla_model")
    elif request.param == "lazy":
        if HAS_XLA:
            pytest.skip("torch_xla takes the place of torch's own backend")
        importlib.import_module("torch._lazy.ts_backend").init()
    return request.param


@pytest.mark.parametrize("device", ["lazy", XLA, MPS], indirect=True)
def test_tensors_share_memory_only_if_they_do(device):
    first, second = (torch.arange(8).to(device) for _ in range(2))
    assert not overlap(first, second)
    assert not overlap(first[::2], second[::2])
    assert overlap(first, first.view(2, 4))
    assert memory_of(first) == memory_of(first.view(2, 4)) != memory_of(second)


def seed(device):
    torch.manual_seed(0)
    if device == "xla":
        importlib.import_module("torch_xla.core.xla_model").set_rng_state(0)


@pytest.mark.parametrize("device", [XLA, MPS], indirect=True)
def test_a_run_is_unchanged_and_a_bad_row_is_named(tmp_path, device):
    def build(data):
        seed(device)
        args = {"use_cpu": False, "optim": "adamw_torch", "eval_strategy": "steps", "eval_steps": 4}
        args |= {"save_strategy": "steps", "save_steps": 4}
        built = kit.trainer(tmp_path, data=data, eval_dataset=kit.rows(4, 8, 8, seed=3), args=args)
        assert built.args.device.type == device
        return built

    report = kit.assert_unchanged(lambda: build(kit.rows(16, 8, 8)))
    assert {"cross-row-leak", "save-would-fail", "token-id-out-of-range"} <= set(report.checked)
    assert kit.stopped(build(kit.bad_rows(16, 8, 8))).rows == (11,)
    assert trainguard.check(build(kit.rows(16, 8, 8))).verdict == "pass"
    assert kit.only(trainguard.check(build(kit.bad_rows(16, 8, 8))), "token-id-out-of-range").rows == (11,)


@pytest.mark.parametrize("device", [XLA, MPS, pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_the_random_stream_of_every_device_is_put_back(device):
    devices = [f"cuda:{i}" for i in range(torch.cuda.device_count())] if device == "cuda" else [device]

    def draw():
        return [torch.rand(4, device=each).tolist() for each in devices]

    draw()
    seed(device)
    expected = draw()
    seed(device)
    with randomness_kept():
        draw()
    assert draw() == expected
