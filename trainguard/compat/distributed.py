"""Private parts of torch.distributed, as of 2.6 to 2.13."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def default_timeout() -> timedelta:
    """The run's own patience, so that the side group waits no longer and no shorter than it would."""
    group: Any = dist.group.WORLD
    try:
        return timedelta(seconds=group._get_backend(group._device_types[0]).options._timeout.total_seconds())
    except (AttributeError, IndexError, RuntimeError):
        return timedelta(minutes=30)
