"""Whatever trainguard itself computes on the model's device must also be possible on Apple's MPS."""

import re
import sys
from functools import cache
from importlib.resources import files
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

import trainguard
from tests import kit
from tests.gpu import kit as gpu

pytestmark = pytest.mark.gpu

OWN, TORCH = (str(Path(package.__file__).parent) for package in (trainguard, torch))
PLAIN = (torch.Tensor, torch.nn.Parameter)
EVALUATED = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}


@cache
def declarations():
    text = files("torchgen").joinpath("packaged/ATen/native/native_functions.yaml").read_text("utf-8")
    entries = re.sub(r"(?m)^\s*#.*\n", "", text).split("- func: ")[1:]
    return {entry.partition("(")[0]: entry for entry in entries}


def runs_on_mps(name):
    """It has a kernel for MPS, or is made of other operators."""
    entry = declarations()[name]
    if re.search(r"\b(MPS|Composite\w+Autograd\w*)\b[\w, ]*:", entry):
        return True
    delegate = re.search(r"structured_delegate: (\S+)", entry)
    return runs_on_mps(delegate[1]) if delegate else "dispatch:" not in entry


class OwnOperators(TorchDispatchMode):
    """Notes the operators with a tensor on the device that trainguard has called, directly or through torch."""

    def __init__(self):
        super().__init__()
        self.places, self.in_float64 = {}, set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        tensors = [each for each in tree_leaves((args, kwargs, result)) if type(each) in PLAIN and each.is_cuda]
        if tensors and operator.namespace == "aten" and (place := own_caller()):
            self.places[operator.name().removeprefix("aten::")] = place
            self.in_float64 |= {place for each in tensors if each.dtype in (torch.float64, torch.complex128)}
        return result


def own_caller():
    """The line, if it is trainguard's. Its modes only pass calls on, and a layer or an optimizer is the run's own."""
    frame = sys._getframe(2)
    while frame is not None:
        code = frame.f_code
        passes_on = code.co_name in ("__torch_dispatch__", "__torch_function__")
        if not (code.co_filename.startswith(TORCH) or passes_on):
            return code.co_filename.startswith(OWN) and f"{code.co_filename}:{frame.f_lineno}"
        if "/optim/" in code.co_filename or "/nn/modules/" in code.co_filename or "/autograd/" in code.co_filename:
            return None
        frame = frame.f_back
    return None


def healthy(folder):
    built = gpu.trainer(folder, args=EVALUATED | {"max_steps": 20}, eval_dataset=kit.rows(4, seed=3))
    assert kit.train(built, **gpu.UNTRAINED).verdict == "pass"


def with_lora(folder):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(gpu.loaded(folder, dtype=torch.bfloat16), peft.LoraConfig(target_modules=["q_proj"]))
    built = gpu.trainer(folder, model, args=EVALUATED | {"gradient_accumulation_steps": 2}, eval_dataset=kit.rows(4))
    assert kit.train(built, **gpu.UNTRAINED).verdict == "pass"


def with_a_bad_id(folder):
    assert kit.stopped(gpu.trainer(folder, data=kit.bad_rows()), **gpu.UNTRAINED).rule == "token-id-out-of-range"


def with_a_nonfinite_gradient(folder):
    built = gpu.trainer(folder)
    built.model.model.norm.weight.data[0] = torch.inf
    assert kit.stopped(built, **gpu.UNTRAINED).rule == "nonfinite-update"


def in_a_loop_with_an_alias(folder):
    accelerator, model = Accelerator(), gpu.loaded(folder)
    loader = DataLoader(kit.rows(), batch_size=4, collate_fn=kit.padded)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
    guard = trainguard.LoopGuard(accelerator, model, optimizer, **gpu.UNTRAINED)
    for batch in guard.watch(loader):
        labels = batch["input_ids"]
        labels[batch["attention_mask"] == 0] = -100
        accelerator.backward(model(**batch, labels=labels).loss)
        optimizer.step()
        optimizer.zero_grad()
    assert "labels-alias-inputs" in {finding.rule for finding in guard.report.findings}


def test_the_list_of_kernels_is_read_correctly():
    assert all(map(runs_on_mps, ("add.Tensor", "index.Tensor", "stack", "flatten.using_ints")))
    assert not any(map(runs_on_mps, ("cudnn_convolution", "_thnn_fused_gru_cell")))


def test_a_planted_call_is_noticed():
    planted = compile("torch.ones(2, device='cuda').double()", str(Path(OWN, "planted.py")), "eval")
    with OwnOperators() as seen:
        torch.zeros(2, device="cuda")
        eval(planted)
    assert set(seen.places) == {"ones", "_to_copy"} and seen.in_float64


SLOW = [pytest.param(run, marks=pytest.mark.slow) for run in (with_lora, with_a_bad_id)]


@pytest.mark.parametrize("run", [healthy, with_a_nonfinite_gradient, in_a_loop_with_an_alias, *SLOW])
def test_each_own_operator_has_a_kernel_for_mps(run, tmp_path):
    with OwnOperators() as seen:
        run(tmp_path)
    assert len(seen.places) > 5
    assert {name: place for name, place in seen.places.items() if not runs_on_mps(name)} == {}
    assert seen.in_float64 == set()
