"""The emulated device fails where a GPU would. The other GPU tests mean nothing unless it does."""

import multiprocessing
import subprocess
import sys

import pytest
import torch
import transformers as hf

from tests import emulated_cuda, kit
from tests.gpu import devices
from tests.gpu import kit as gpu

pytestmark = pytest.mark.gpu
emulated_only = pytest.mark.skipif(not emulated_cuda.is_installed(), reason="it would end a real device's context")


def exit_code_of_fork(action):
    child = multiprocessing.get_context("fork").Process(target=action)
    child.start()
    child.join()
    return child.exitcode


def test_devices_cannot_be_mixed(two_devices):
    first, second = torch.ones(2, device="cuda:0"), torch.ones(2, device="cuda:1")
    for other in (second, torch.ones(2)):
        with pytest.raises(RuntimeError, match="same device"):
            first + other
    assert (first.to("cuda:1") + second).device == second.device


def test_gradients_cross_devices_and_each_counts_its_own_memory(two_devices):
    weight = torch.ones(1024, device="cuda:0", requires_grad=True)
    before = torch.cuda.memory_allocated(0), torch.cuda.memory_allocated(1)
    moved = weight.to("cuda:1")
    assert (torch.cuda.memory_allocated(0), torch.cuda.memory_allocated(1)) == (before[0], before[1] + 4096)
    (3 * moved).sum().backward()
    assert (weight.grad.device, weight.grad[0].item()) == (weight.device, 3)


def test_reads_count_as_syncs():
    values = torch.ones(4, device="cuda")
    with devices.counting_syncs() as syncs:
        doubled = values * 2
        assert syncs() == 0
        doubled[0].item(), doubled.cpu(), doubled.nonzero()
        assert syncs() == 3


def test_memory_runs_out():
    assert devices.peak_of(lambda: torch.empty(1 << 20, device="cuda")) == 4 << 20
    with devices.free_memory(64 << 20), pytest.raises(torch.OutOfMemoryError):
        torch.empty(1 << 25, device="cuda")


def test_the_device_has_a_random_stream_of_its_own():
    on_host, on_device = torch.get_rng_state(), torch.cuda.get_rng_state()
    torch.rand(3, device="cuda")
    assert torch.equal(torch.get_rng_state(), on_host)
    assert not torch.equal(torch.cuda.get_rng_state(), on_device)


def test_a_forked_child_cannot_use_the_device():
    values = torch.ones(2, device="cuda")
    assert exit_code_of_fork(lambda: values.shape) == 0
    assert exit_code_of_fork(lambda: values + 1) == 1


def test_the_host_cannot_read_the_address_of_a_tensor():
    code = "import ctypes, torch; from tests import emulated_cuda; emulated_cuda.install(); "
    code += "ctypes.string_at(torch.ones(2, device='cuda').data_ptr(), 4)"
    assert subprocess.run([sys.executable, "-c", code]).returncode < 0


@emulated_only
def test_a_bad_index_ends_the_context():
    table, ids = torch.ones(4, 2, device="cuda"), torch.tensor([4], device="cuda")
    for action in (lambda: torch.nn.functional.embedding(ids, table), devices.assert_usable):
        with pytest.raises(RuntimeError, match="device-side assert"):
            action()
    emulated_cuda.state().asserted = False


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_model_has_hub_kernels_and_computes_what_the_cpu_does(tmp_path, kind):
    model = gpu.loaded(tmp_path, kind, config={"num_key_value_heads": 2, "attention_dropout": 0.0})
    assert any("_kernel_repo" in vars(module) for module in model.modules())
    reference = hf.AutoModelForCausalLM.from_pretrained(gpu.saved(tmp_path))
    batch = kit.collate(kit.rows(4))
    model(**{key: value.cuda() for key, value in batch.items()}).loss.backward()
    reference(**batch).loss.backward()
    for ours, expected in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.cpu(), expected.grad, atol=1e-4, rtol=1e-2)


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_a_recurrent_layer_computes_what_the_cpu_does(kind):
    layer, inputs, gradients = kind(4, 4), torch.randn(3, 2, 4), []
    for device in ("cpu", "cuda"):
        output = layer.to(device)(inputs.to(device))[0]
        gradients.append([each.cpu() for each in torch.autograd.grad(output.square().sum(), layer.parameters())])
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-2)
