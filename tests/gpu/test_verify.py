"""`verify` runs the recorded rows on the device."""

import pytest
import torch

from tests import kit
from tests.gpu import kit as gpu
from tests.verification import runs
from trainguard.verification.examination import device
from trainguard.verification.examination.runner import Runner

pytestmark = pytest.mark.gpu


def test_the_device_is_used_while_it_has_room(tmp_path, monkeypatch):
    def measured(**options):
        results = runs.clean(tmp_path / "run", **options)._data.results
        assert results.answers[0].base is not None
        return results.figures["device"], results.main.score.value

    built = gpu.trainer(tmp_path, processing_class=kit.tokenizer())
    kit.train(built, ignore=runs.OTHER_RULES)
    built.save_model()
    name, loss = measured(device="cpu")
    assert name == "cpu"
    monkeypatch.setattr(device, "WORKING_BYTES", 1 << 20)
    state = torch.cuda.get_rng_state()
    assert measured() == ("cuda:0", pytest.approx(loss, rel=0.01))
    assert torch.cuda.get_rng_state().equal(state)

    def logits(runner, rows, real=Runner._logits):
        if runner.device.type == "cuda":
            torch.empty(1 << 42, dtype=torch.uint8, device="cuda")
        return real(runner, rows)

    with monkeypatch.context() as patch:
        patch.setattr(Runner, "_logits", logits)
        assert measured(device="cuda") == ("cpu", pytest.approx(loss))
    monkeypatch.setattr(device, "WORKING_BYTES", 1 << 50)
    assert measured()[0] == "cpu"
