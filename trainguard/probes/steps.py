"""Alternatives to `Subject.loss` for running a batch through the model in a dry run."""

from typing import Any

from trainguard.compat.ownership import user_method
from trainguard.compat.transformers_ import evaluating, first_step
from trainguard.compat.trl_rollouts import generates
from trainguard.isolation.dry_run import Unavailable, UserCodeError, user_code
from trainguard.probes.fake_weights import needs_values
from trainguard.probes.model_dry_run import Subject
from trainguard.probes.traced_pass import Step


def training_step(subject: Subject, inputs: Any) -> Any:
    """Run the batch as the first training step would, after the setup that user code does for it."""
    if (trainer := subject.trainer) is None or generates(trainer):
        return subject.loss(inputs)
    try:
        with user_code():
            first_step.begin(trainer, needs_values)
    except UserCodeError as error:
        raise Unavailable(f"the start of training raises {error}") from None
    with user_code():
        return first_step.forward_only(trainer, subject.model, inputs)


def opening_step(trainer: Any) -> Step:
    """The step for preflight's training batches. A custom `training_step` may change a batch before the loss."""
    return training_step if user_method(trainer, "training_step") else Subject.loss


def evaluation_step(subject: Subject, inputs: Any) -> Any:
    subject.model.eval()
    if subject.trainer is None or generates(subject.trainer) or not evaluating.has_stock_step(subject.trainer):
        return subject.loss(inputs)
    with user_code():
        return evaluating.step(subject.trainer, subject.model, inputs)
