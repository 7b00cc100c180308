"""Config dialects.

Each is a module with a `NAME`, `schemas(config)`, which gives the dataclasses whose fields are its keys, and
`build(config, *, scratch, collator, intake, weights)`, which returns a `Job`.
"""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Job:
    """A real Trainer, and what of the config did not go into it."""

    trainer: Any
    unread: list[str]
    """A sentence for each key that has no effect on the run."""
    disabled: list[str]
    """The keys that were switched off because the job is only checked here."""
