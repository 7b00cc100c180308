"""What the loss of a library's trainer is (transformers 4.57 to 5.27, trl up to 1.20)."""

import inspect
from typing import Any

from trainguard.compat import models
from trainguard.compat.ownership import user_method
from trainguard.compat.transformers_.trainer import has_trl_loss


def has_stock_loss(trainer: Any) -> bool:
    """Whether `compute_loss` is that of Transformers itself."""
    return trainer is not None and user_method(trainer, "compute_loss", libraries=("transformers", "unsloth")) is None


def has_token_loss(trainer: Any) -> bool:
    """For a stock language model without custom loss code: whether a step's loss is the mean cross-entropy."""
    args = trainer.args
    if args.label_smoothing_factor:
        return False
    if has_trl_loss(trainer):
        is_supervised = type(trainer).compute_loss.__qualname__.endswith("SFTTrainer.compute_loss")
        return is_supervised and getattr(args, "loss_type", None) in (None, "nll", "chunked_nll")
    if not has_stock_loss(trainer):
        return False
    if (
        not trainer.model_accepts_loss_kwargs
        or args.gradient_accumulation_steps * args.world_size * max(args.n_gpu, 1) == 1
    ):
        return True
    # Some models take `num_items_in_batch` and ignore it. Their loss is then scaled by the number of batches.
    forward = inspect.unwrap(models.forward_of(models.without_adapters(trainer.model)))
    return "loss_function" in forward.__code__.co_names or not forward.__module__.startswith("transformers.")
