"""What the live guard and preflight both take from a Trainer."""

from typing import Any

from torch import nn

from trainguard.compat.models import unwrapped, without_adapters
from trainguard.compat.transformers_.trainer import has_trl_loss, own_loss_code
from trainguard.facts.setup import Setup
from trainguard.inspection.setup import find_tokenizer, read_model, read_tokenizer
from trainguard.inspection.source import defined_at
from trainguard.probes.traced_pass import Rehearsal


def read_setup(trainer: Any) -> Setup:
    own_code = own_loss_code(trainer)
    return Setup(
        model=read_model(trainer.model),
        tokenizer=read_tokenizer(find_tokenizer(trainer.processing_class, trainer.data_collator)),
        custom_loss=None if own_code is None else defined_at(own_code),
        fused_loss=own_code is None and has_trl_loss(trainer),
        args=trainer.args,
        label_smoothing=trainer.args.label_smoothing_factor > 0,
    )


def rehearsal_for(trainer: Any) -> Rehearsal:
    def loss(model: nn.Module, inputs: Any) -> Any:
        # Both are undone with the rest of the rehearsal.
        trainer.log = lambda *args, **kwargs: None
        vars(trainer).setdefault("current_gradient_accumulation_steps", trainer.args.gradient_accumulation_steps)
        return trainer.compute_loss(model, inputs)

    fused = own_loss_code(trainer) is None and has_trl_loss(trainer)
    backbone = getattr(without_adapters(trainer.model), "base_model", None) if fused else None
    return Rehearsal(unwrapped(trainer.model), loss, (trainer,), trainer.args.world_size > 1, backbone=backbone)
