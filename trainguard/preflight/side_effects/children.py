"""Each Python that a checked script starts joins the private view, and ends the check where it would train.

Children are reached through `PYTHONPATH`. So the check ends before `os.exec`, or a Python with `-I`, `-E`, `-S` or its
own `PYTHONPATH`. A Python that a shell script starts with another `PYTHONPATH` does train, in the private view.
"""

import sys
from typing import NoReturn

from trainguard.compat.after_import import after_import
from trainguard.compat.patcher import Patcher
from trainguard.compat.script_mode.training_calls import wrap_train
from trainguard.preflight.side_effects.no_training import forbid_training
from trainguard.preflight.side_effects.no_uploads import forbid_uploads
from trainguard.sandbox import inside, worker


def stop_in_child() -> NoReturn:
    inside.refuse(f"trains in another process. Check what that process runs instead: {' '.join(sys.argv)}")


def start_child() -> None:
    worker.join()
    patcher = Patcher()
    forbid_uploads()
    forbid_training(patcher, stop_in_child)
    after_import("transformers.trainer", lambda module: wrap_train(patcher, module, lambda *_, **__: stop_in_child()))
