"""Reads a run's hyperparameters: from the optimizer if it exists yet, and otherwise from the arguments."""

from collections.abc import Sized
from math import ceil
from typing import Any

import torch
from torch import nn

from trainguard.compat import models, optimizers
from trainguard.compat.ownership import user_method
from trainguard.compat.parallelism import is_shuffled
from trainguard.compat.peft_ import adapter_configs
from trainguard.compat.transformers_.real_run import real_run
from trainguard.compat.trl_rollouts import uses_of_a_row
from trainguard.core.facts.setup import Hyperparameters

# Half of the smallest float16. A smaller epsilon is zero there.
_MIN_FLOAT16_EPSILON = 3e-8


def of_trainer(trainer: Any) -> Hyperparameters:
    args, live = trainer.args, trainer.is_in_train
    steps = trainer.state.max_steps if live else planned_steps(trainer)
    own = user_method(trainer, "create_optimizer", "create_optimizer_and_scheduler") or trainer.optimizer_cls_and_kwargs
    settings = _of_optimizer(trainer.optimizer, trainer.model)
    if trainer.optimizer is None and not own:
        name = str(getattr(args.optim, "value", args.optim))
        settings |= {"rate": args.learning_rate, "adam": "adam" in name and "schedule_free" not in name}
        settings |= {"epsilon": args.adam_epsilon, "decay": args.weight_decay}
    own_schedule = optimizers.given_scheduler(trainer) or user_method(trainer, "create_scheduler")
    warms_up = not own_schedule and args.lr_scheduler_type not in ("constant", "reduce_lr_on_plateau")
    return Hyperparameters(
        **settings,
        **_of_model(trainer.model, args.fp16),
        steps=steps,
        warmup=args.get_warmup_steps(steps) if steps and warms_up else 0,
        clip=args.max_grad_norm or None,
        smoothing=args.label_smoothing_factor,
        preference_beta=args.beta if _is_dpo(args) else None,
        shuffled=is_shuffled(trainer.callback_handler.train_dataloader) if live else False,
    )


def of_loop(accelerator: Any, model: nn.Module, optimizer: Any, loader: Any) -> Hyperparameters:
    settings = _of_optimizer(optimizer, model)
    settings |= _of_model(model, accelerator.mixed_precision == "fp16")
    return Hyperparameters(**settings, shuffled=is_shuffled(loader))


def planned_steps(trainer: Any) -> int | None:
    args = trainer.args
    if args.max_steps > 0:
        return int(args.max_steps)
    if not isinstance(trainer.train_dataset, Sized) or not real_run(trainer).has_all_rows:
        return None
    batches = ceil(len(trainer.train_dataset) * uses_of_a_row(args) / (args.train_batch_size * args.world_size))
    return ceil(args.num_train_epochs * ceil(batches / args.gradient_accumulation_steps))


def _is_dpo(args: Any) -> bool:
    """In other losses, and in online trainers, `beta` is the weight of an optional term."""
    kinds = getattr(args, "loss_type", None)
    return hasattr(args, "beta") and kinds in ("sigmoid", ["sigmoid"], "hinge", ["hinge"], "kto")


def _of_optimizer(optimizer: Any, model: nn.Module) -> dict[str, Any]:
    inner = optimizers.innermost(optimizer)
    groups = [group for group in getattr(inner, "param_groups", ()) if group.get("params")]
    # A few scalars, such as a temperature, may have a separate learning rate.
    main: Any = max(groups, key=lambda group: sum(map(_size, group["params"])), default={})
    if not isinstance(rate := main.get("initial_lr", main.get("lr")), float | int):
        return {}
    adam = optimizers.is_adam(inner)
    found = {"rate": rate, "adam": adam, "decay": main.get("weight_decay") or 0.0}
    if not (adam and isinstance(epsilon := main.get("eps"), float)):
        return found
    held = {id(parameter) for group in groups for parameter in group["params"]}
    half = (n for n, p in model.named_parameters() if p.requires_grad and p.dtype is torch.float16 and id(p) in held)
    is_bare = isinstance(inner, torch.optim.Adam | torch.optim.AdamW) and optimizers.is_plain_optimizer(optimizer)
    is_bare &= epsilon < _MIN_FLOAT16_EPSILON and not models.is_sharded(model)
    return found | {"epsilon": epsilon, "half": tuple(half) if is_bare else ()}


def _of_model(model: nn.Module, casts_to_half: bool) -> dict[str, Any]:
    configs = [config for _, config, _ in adapter_configs(model)]
    drops = [(module.p, path) for path, module in model.named_modules() if type(module) is nn.Dropout]
    alphas = [
        config.lora_alpha
        for config in configs
        if hasattr(config, "lora_alpha") and not vars(config).get("alpha_pattern")
    ]
    return {
        "computes_in_half": casts_to_half or any(p.dtype is torch.float16 for p in model.parameters()),
        "adapter": bool(configs),
        "lora_alpha": max(alphas, default=None),
        "dropout": max(drops, default=(0.0, "")),
    }


def _size(parameter: torch.Tensor) -> int:
    return 0 if nn.parameter.is_lazy(parameter) else parameter.numel()
