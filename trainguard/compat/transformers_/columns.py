"""Which columns a Trainer keeps. Needed while `_signature_columns` is private (transformers 5.27)."""

from collections.abc import Collection
from typing import Any


def expected_columns(trainer: Any) -> Collection[str]:
    """The columns that the trainer, or its model, says it reads."""
    before = trainer._signature_columns
    try:
        trainer._set_signature_columns_if_needed()
        return trainer._signature_columns or ()
    finally:
        trainer._signature_columns = before


def kept_by(collate: Any) -> Collection[str] | None:
    """The columns that Trainer's wrapper around a collator lets through; None if there is no such wrapper."""
    return getattr(collate, "__dict__", {}).get("signature_columns")
