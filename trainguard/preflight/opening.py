"""Sets the trainer's state and runs custom callbacks as the start of training would, as data and models may need it.

The callbacks are called only if a dry run shows that they write no file and reach no service.
"""

from contextlib import redirect_stderr, redirect_stdout, suppress
from io import StringIO
from typing import Any

from trainguard.compat.ownership import user_callback
from trainguard.compat.transformers_ import first_step
from trainguard.isolation.dry_run import DryRun, Unavailable, can_fork, is_in_a_check, user_code


def prepare_as_training_would(trainer: Any) -> None:
    """For a trainer that will not train. Its callbacks run only if a dry run shows that they have no side effects."""
    if not (can_fork() or is_in_a_check()):
        return  # Without a fork this is the user's real trainer, which has yet to train.

    def send_begin_events() -> None:
        with user_code():
            first_step.send_begin_events(trainer)

    first_step.set_state(trainer)
    with suppress(Unavailable):
        if user_callback(trainer, *first_step.OPENING_EVENTS):
            DryRun().run(send_begin_events)
            with redirect_stdout(StringIO()), redirect_stderr(StringIO()):  # They may announce that training begins.
                send_begin_events()
    with suppress(Unavailable), user_code():
        if hasattr(trainer.train_dataset, "set_epoch"):
            trainer.train_dataset.set_epoch(0)
