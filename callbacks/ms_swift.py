"""Guards an ms-swift run.

swift sft config.yaml --external_plugins callbacks/ms_swift.py --callbacks trainguard
"""

from typing import Any

from swift.callbacks import callbacks_map

from trainguard import TrainGuardCallback


def guard(args: Any, trainer: Any) -> TrainGuardCallback:
    return TrainGuardCallback()


callbacks_map["trainguard"] = guard
