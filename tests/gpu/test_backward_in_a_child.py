"""Beside a GPU, torch's engine refuses to run in the child of a process that has run a backward pass."""

import pytest
import torch

from tests import kit
from trainguard.compat.torch_ import backward
from trainguard.isolation.dry_run import DryRun

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _engine_has_run():
    torch.ones(2, requires_grad=True).sum().backward()


@pytest.mark.parametrize(
    ("kind", "reentrant"), [("llama", None), ("llama", True), ("llama", False), ("mixtral", None), ("gpt2", None)]
)
def test_a_child_gets_the_engines_gradients(monkeypatch, kind, reentrant):
    net = kit.model(kind, **{"num_key_value_heads": 2} if kind == "mixtral" else {}).train()
    if reentrant is not None:
        net.gradient_checkpointing_enable({"use_reentrant": reentrant})
    net.lm_head.weight.register_hook(lambda gradient: gradient * 3)
    walks, walk = [], backward.run_backward
    monkeypatch.setattr(backward, "run_backward", lambda *args, **kwargs: walks.append(1) or walk(*args, **kwargs))

    def gradients():
        torch.manual_seed(0)
        for _ in range(2):
            with torch.autocast("cpu", enabled=kind == "gpt2"):
                output = net(**kit.collate(kit.rows(3)))
            output.logits.grad_fn.register_prehook(lambda given: (given[0] * 2,))
            (of_logits,) = torch.autograd.grad(output.loss, output.logits, retain_graph=True)
            output.loss.backward()
        return len(walks), [of_logits, *(parameter.grad for parameter in net.parameters())]

    (walked, found), (_, expected) = DryRun().run(gradients), gradients()
    assert walked >= 4
    torch.testing.assert_close(found, expected)
