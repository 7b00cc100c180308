"""MPI starts in a process of its own, so that it cannot disturb the other tests."""

import json
import subprocess
import sys

import pytest

SCRIPT = """
import json, torch
from trainguard import TrainGuardError, layout
try:
    from mpi4py import MPI
except (ImportError, RuntimeError):
    raise SystemExit(77)

strides = []

def total(values):
    strides.append(values.stride())
    result = torch.empty(values.shape)
    MPI.COMM_SELF.Allreduce(values, result)
    return result

guarded = layout.contract(total, inputs={"values": "*shape"}, output="*shape", contiguous=["values"])
transposed = torch.arange(6.0).view(2, 3).t()
seen = {"odd": guarded(torch.tensor([1 + 2j]).real.contiguous()).tolist(), "strides": strides[0]}
try:
    seen["plain is right"] = torch.equal(total(transposed), transposed)
except BufferError:
    seen["plain is right"] = False
try:
    guarded(transposed)
except TrainGuardError as error:
    seen["rule"] = error.findings[0].rule
seen["fixed is right"] = torch.equal(guarded(layout.canonical_strides(transposed)), transposed)
print(json.dumps(seen))
"""


def test_a_contract_keeps_strided_tensors_from_mpi():
    pytest.importorskip("mpi4py")
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=120)
    if result.returncode == 77:
        pytest.skip("mpi4py finds no MPI library")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout.splitlines()[-1]) == {
        "odd": [1.0],
        "strides": [1],
        "plain is right": False,
        "rule": "kernel-contract",
        "fixed is right": True,
    }
