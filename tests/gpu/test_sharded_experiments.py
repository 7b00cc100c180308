"""The probes and the trial evaluation of a sharded model, which one rank runs alone on the host."""

import json

import pytest

from tests.gpu import kit as gpu
from tests.gpu.sharded_experiments import RULES
from tests.gpu.sharded_experiments import __name__ as program

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.mark.parametrize("stack", ["DDP", "FSDP2", "ZERO3"])
def test_faults_are_named_and_nothing_is_skipped(tmp_path, two_devices, stack):
    pytest.importorskip("deepspeed" if stack == "ZERO3" else "accelerate")
    pytest.importorskip("flash_attn")
    gpu.saved(tmp_path)
    result = gpu.launch("-m", program, tmp_path, options=getattr(gpu, stack))
    assert result.returncode == 0, result.stdout
    found = json.loads((tmp_path / "found.json").read_text())
    assert {case: each["skipped"] for case, each in found.items() if each["skipped"]} == {}
    assert set(found["healthy"]["checked"]) == RULES
    assert {case: each["loud"] for case, each in found.items()} == {
        "healthy": [],
        "hook": ["cross-row-leak"],
        "bidirectional": ["future-token-leak"],
        "metrics": ["eval-would-fail"],
    }
