"""The ways in which a dry run takes a batch through the model, beside the plain `Subject.loss`."""

from typing import Any

from trainguard.compat.transformers_ import evaluating, rehearsal
from trainguard.isolation.dry_run import Unavailable, UserCodeError, user_code
from trainguard.probes.model_dry_run import Subject


def training_step(subject: Subject, inputs: Any) -> Any:
    """As the first step of the run would, with all that the user's code prepares for it."""
    if (trainer := subject.trainer) is None:
        return subject.loss(inputs)
    if not trainer.is_in_train and rehearsal.has_own_loop(trainer):
        raise Unavailable("the trainer has a training loop of its own")
    try:
        with user_code():
            rehearsal.begin(trainer)
    except UserCodeError as error:
        raise Unavailable(f"the start of training raises {error}") from None
    with user_code():
        return rehearsal.forward_only(trainer, subject.model, inputs)


def evaluation_step(subject: Subject, inputs: Any) -> Any:
    subject.model.eval()
    if subject.trainer is None or not evaluating.has_stock_step(subject.trainer):
        return subject.loss(inputs)
    with user_code():
        return evaluating.step(subject.trainer, subject.model, inputs)
