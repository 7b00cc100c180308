"""Correct runs with unusual optimizers and schedules."""

import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerCallback

from tests import kit


def stepping_inside_the_backward_pass(folder):
    """Layer-wise updates: a hook steps each weight and frees its gradient, and the Trainer's optimizer is a shell."""
    net = kit.model()
    inner = {weight: torch.optim.AdamW([weight], lr=1e-3) for weight in net.parameters()}

    def update(weight):
        inner[weight].param_groups[0]["lr"] = shell.param_groups[0]["lr"]
        inner[weight].step()
        inner[weight].zero_grad()

    class Shell(torch.optim.Optimizer):
        def step(self, closure=None):
            return None

    shell = Shell(net.parameters(), {"lr": 1e-3})
    for weight in inner:
        weight.register_post_accumulate_grad_hook(update)
    trainer = kit.trainer(folder, net, args={"max_steps": 6, "max_grad_norm": 0.0}, optimizers=(shell, None))
    trainer.observed = lambda: [optimizer.state[weight]["step"].item() for weight, optimizer in inner.items()]
    return trainer


def schedule_free_weights_that_move_with_the_mode(folder):
    """Schedule-free SGD: `train()` and `eval()` on the optimizer move the weights, and `step` insists on the mode."""

    class ScheduleFree(torch.optim.Optimizer):
        def __init__(self, weights):
            super().__init__(weights, {"lr": 0.05, "beta": 0.9, "count": 0, "training": False})

        @torch.no_grad()
        def switch(self, training):
            for group in self.param_groups:
                if group["training"] != training:
                    group["training"] = training
                    share = 1 - group["beta"] if training else 1 - 1 / group["beta"]
                    for weight in filter(self.state.__contains__, group["params"]):
                        weight.lerp_(self.state[weight]["z"], share)

        def train(self):
            self.switch(True)

        def eval(self):
            self.switch(False)

        @torch.no_grad()
        def step(self, closure=None):
            for group in self.param_groups:
                if not group["training"]:
                    raise RuntimeError("step() needs train mode")
                group["count"] += 1
                share = 1 / group["count"]
                for weight in group["params"]:
                    z = self.state[weight].setdefault("z", weight.clone())
                    weight.lerp_(z, share).add_(weight.grad, alpha=group["lr"] * (group["beta"] * (1 - share) - 1))
                    z.sub_(weight.grad, alpha=group["lr"])

    net = kit.model()
    args = {"max_steps": 6, "lr_scheduler_type": "constant", "eval_strategy": "steps", "eval_steps": 2}
    args |= {"save_strategy": "steps", "save_steps": 2}
    optimizers = (ScheduleFree(net.parameters()), None)
    return kit.trainer(folder, net, args=args, optimizers=optimizers, eval_dataset=kit.rows(6, seed=1))


def muon_and_adamw_behind_one_facade(folder):
    """Muon for matrices and AdamW for the rest behind one object, with the embeddings held at rate zero at first."""
    if not hasattr(torch.optim, "Muon"):
        pytest.skip("this torch has no Muon")

    class Both(torch.optim.Optimizer):
        def __init__(self, *parts):
            self.parts, self.defaults = parts, {}

        @property
        def param_groups(self):
            return [group for part in self.parts for group in part.param_groups]

        @property
        def state(self):
            return {weight: state for part in self.parts for weight, state in part.state.items()}

        def step(self, closure=None):
            for part in self.parts:
                part.step()

        def zero_grad(self, set_to_none=True):
            for part in self.parts:
                part.zero_grad(set_to_none)

        def state_dict(self):
            return {"parts": [part.state_dict() for part in self.parts]}

        def load_state_dict(self, state_dict):
            for part, state in zip(self.parts, state_dict["parts"], strict=True):
                part.load_state_dict(state)

    def trapezoid(step):
        return min((step + 1) / 2, 1.0, (8 - step) / 3)

    net = kit.model()
    matrices = [weight for weight in net.model.layers.parameters() if weight.ndim == 2]
    gains = [weight for weight in net.parameters() if weight.ndim == 1]
    tables = [net.model.embed_tokens.weight, net.lm_head.weight]
    optimizer = Both(
        torch.optim.Muon(matrices, lr=0.02),
        torch.optim.AdamW([{"params": gains}, {"params": tables}], lr=1e-3, weight_decay=0.0),
    )
    schedule = LambdaLR(optimizer, [trapezoid, trapezoid, lambda step: trapezoid(step) * (step >= 3)])
    args = {"max_steps": 8, "save_strategy": "steps", "save_steps": 4}
    return kit.trainer(folder, net, args=args, optimizers=(optimizer, schedule))


def an_optimizer_for_each_weight_in_gradient_hooks(folder):
    """Trainer's own optimizer is a stand-in with a rate of zero."""
    net = kit.model()
    own = {weight: torch.optim.AdamW([weight], 1e-3) for weight in net.parameters()}

    def step(weight):
        own[weight].step()
        own[weight].zero_grad()

    for weight in own:
        weight.register_post_accumulate_grad_hook(step)
    stand_in = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], 0.0)
    return kit.trainer(folder, net, optimizers=(stand_in, None))


def plain_descent_in_gradient_hooks(folder):
    def step(weight):
        weight.data.add_(weight.grad, alpha=-0.1)
        weight.grad = None

    net = kit.model()
    for weight in net.parameters():
        weight.register_post_accumulate_grad_hook(step)
    return kit.trainer(folder, net, args={"max_steps": 18})


def a_second_optimizer_stepped_by_a_callback(folder):
    net = kit.model()
    matrices, rest = ([p for p in net.parameters() if (p.ndim == 2) == wanted] for wanted in (True, False))
    second = torch.optim.SGD(matrices, 0.1)

    class Step(TrainerCallback):
        def on_optimizer_step(self, *args, **kwargs):
            second.step()

    return kit.trainer(folder, net, optimizers=(torch.optim.AdamW(rest), None), callbacks=[Step()])


CASES = [
    an_optimizer_for_each_weight_in_gradient_hooks,
    plain_descent_in_gradient_hooks,
    a_second_optimizer_stepped_by_a_callback,
    stepping_inside_the_backward_pass,
    schedule_free_weights_that_move_with_the_mode,
    muon_and_adamw_behind_one_facade,
]
