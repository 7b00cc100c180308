"""Code that a library puts into a model is not the user's, and code that the user puts there is."""

import inspect
import json
from functools import partial, update_wrapper
from types import MethodType

import pytest
import torch
import transformers as hf
from accelerate.hooks import ModelHook, add_hook_to_module

from tests import kit
from tests.gpu import kit as gpu
from trainguard.compat.ownership import is_library_model, is_user_defined
from trainguard.inspection.source import is_installed

pytestmark = pytest.mark.gpu
kernels = pytest.importorskip("kernels", minversion="0.19")

KERNEL = """
from types import SimpleNamespace
from torch import nn

class Norm(nn.Module):
    def forward(self, hidden_states):
        return hidden_states

def attention(module, query, *args, **kwargs):
    return query.transpose(1, 2), None

layers = SimpleNamespace(Norm=Norm)
"""


def build_of_a_kernel(folder, name):
    (build := folder / name / "build" / "torch-cpu").mkdir(parents=True)
    (build / "__init__.py").write_text(KERNEL)
    about = {"name": name, "id": f"_{name}_cpu_0a1b2c3", "version": 1, "license": "MIT", "python-depends": []}
    (build / "metadata.json").write_text(json.dumps(about | {"backend": {"type": "cpu"}}))
    return build


def shifted(rows):
    batch = kit.collate(rows)
    return batch | {"labels": torch.nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=-100)}


def test_a_fault_in_a_model_with_hub_kernels_is_an_error(tmp_path):
    net = gpu.loaded(tmp_path)
    used = kernels.get_kernelized_layers(net)
    assert used.layers and used.funcs
    assert kit.stopped(gpu.trainer(tmp_path, net, collator=shifted), **gpu.UNTRAINED).rule == "label-shift"


class OwnHook(ModelHook):
    def post_forward(self, module, output):
        return output


def own(module, states):
    return states


@pytest.mark.parametrize("with_hooks", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda norm: setattr(norm, "forward", MethodType(own, norm)),
        lambda norm: setattr(norm, "forward", update_wrapper(partial(own, norm), norm.forward)),
        lambda norm: add_hook_to_module(norm, OwnHook(), append=True),
        lambda norm: setattr(add_hook_to_module(norm, ModelHook()), "_old_forward", partial(own, norm)),
    ],
)
def test_what_the_user_puts_over_a_hub_kernel_is_the_users(tmp_path, change, with_hooks):
    net = gpu.loaded(tmp_path)
    if with_hooks:
        add_hook_to_module(net.model.norm, ModelHook())
    assert is_library_model(net)
    change(net.model.norm)
    assert not is_library_model(net)


def test_an_exception_in_a_hub_kernel_is_placed_at_the_users_line(tmp_path):
    net = gpu.loaded(tmp_path)
    add_hook_to_module(net.model.norm, ModelHook())

    def loss(outputs, labels, **_):
        return net.model.norm(outputs.logits[..., :3]).sum()

    finding = kit.stopped(gpu.trainer(tmp_path, net, compute_loss_func=loss), **gpu.UNTRAINED)
    assert finding.rule == "forward-failed" and finding.location.endswith(kit.line_of(loss, "net.model.norm"))
    assert is_installed(inspect.getfile(net.model.norm._old_forward)) and not is_installed(__file__)


def test_a_kernel_from_a_local_folder_is_the_users(tmp_path):
    net = gpu.loaded(tmp_path)
    local = kernels.LocalLayerRepository(build_of_a_kernel(tmp_path, "mine"), layer_name="Norm")
    with kernels.use_kernel_mapping({"RMSNorm": {"cuda": local}}, inherit_mapping=False):
        kernels.kernelize(net.model.norm, mode=kernels.Mode.TRAINING)
    assert not is_library_model(net) and is_user_defined(net.model.norm.forward)


@pytest.mark.parametrize("name", ["downloaded", "local"])
def test_an_attention_kernel_is_a_librarys_if_it_comes_from_the_hub(tmp_path, monkeypatch, name):
    origin = kernels.RepoInfo("kernels-community/attention", "main") if name == "downloaded" else None
    kernel = kernels._internals.importer._import_from_path(build_of_a_kernel(tmp_path, name), {}, origin)
    monkeypatch.setitem(hf.AttentionInterface._global_mapping, name, kernel.attention)
    assert is_library_model(gpu.loaded(tmp_path, attn_implementation=name)) is (name == "downloaded")
