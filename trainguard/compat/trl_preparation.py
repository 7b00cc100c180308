"""Observes the rows inside TRL's `_prepare_dataset`, which truncates and drops them before a trainer exists.

Private in TRL 0.24 to 1.x, and needed until TRL reports this. `datasets` is patched, so that TRL is not imported
for a script that does not use it.
"""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

from trainguard.compat.patcher import Patcher

WATCHED: weakref.WeakSet[Any] = weakref.WeakSet()
"""The trainers whose preparation has been judged."""
WITH_PROMPTS: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
"""The trainers whose training rows are conversations, or prompts with their answers, each with the answers' column."""

_CONVERTERS = ("maybe_convert_to_chatml", "_func")
_LOSSLESS_PACKING = ("wrapped", "bfd_split", "bfd-requeue")


@dataclass(frozen=True)
class Preparation:
    trainer: Any
    args: Any
    split: str
    tokenizer: Any
    template: str | None
    """The one that is used in place of the tokenizer's."""
    text_column: str | None
    limit: int | None
    """None if nothing is truncated."""
    keeps_end: bool
    formatted: bool
    """Whether a custom `formatting_func` turns a row into text."""


def prepares_rows(trainer: Any) -> bool:
    is_of_trl = any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__)
    return is_of_trl and hasattr(trainer.args, "max_length")


def skips_preparation(args: Any) -> bool:
    return bool((getattr(args, "dataset_kwargs", None) or {}).get("skip_prepare_dataset"))


def length_limit(args: Any, packing: bool) -> int | None:
    """Best-fit packing truncates a row that is longer than a block. The other strategies carry the rest over."""
    return None if packing and getattr(args, "packing_strategy", None) in _LOSSLESS_PACKING else args.max_length


def as_stored(rows: Any) -> Any:
    """Without the transform that TRL 0.24 sets, which only drops the values that are None."""
    transform = getattr(rows, "format", {}).get("format_kwargs", {}).get("transform")
    return rows.with_format(None) if getattr(transform, "__module__", "").startswith("trl.") else rows


@contextmanager
def tapped(on_rows: Callable[[Preparation, Any], None], on_filter: Callable[..., None]) -> Iterator[None]:
    """Call `on_rows` with the rows that go into, and come out of, each step after TRL's conversion of formats.

    `on_filter` gets the preparation, and the rows before and after a filter.
    """
    import datasets

    def mapped(original: Callable[..., Any], rows: Any, /, *args: Any, **kwargs: Any) -> Any:
        preparation = _preparation(sys._getframe(2))
        if preparation is None or (args and getattr(args[0], "__name__", "") in _CONVERTERS):
            return original(rows, *args, **kwargs)
        on_rows(preparation, rows)
        result = original(rows, *args, **kwargs)
        on_rows(preparation, result)
        return result

    def filtered(original: Callable[..., Any], rows: Any, /, *args: Any, **kwargs: Any) -> Any:
        preparation, kept = _preparation(sys._getframe(2)), original(rows, *args, **kwargs)
        if preparation is not None:
            on_filter(preparation, rows, kept)
        return kept

    with Patcher() as patcher:
        for kind in (datasets.Dataset, datasets.IterableDataset):
            patcher.wrap(kind, "map", mapped)
            patcher.wrap(kind, "filter", filtered)
        yield


def _preparation(caller: FrameType) -> Preparation | None:
    if caller.f_code.co_name != "_prepare_dataset" or not caller.f_globals.get("__name__", "").startswith("trl."):
        return None
    names = caller.f_locals
    if not {"self", "args", "processing_class", "dataset_name"} <= names.keys():
        return None
    trainer, args, name = names["self"], names["args"], names["dataset_name"]
    return Preparation(
        trainer=trainer,
        args=args,
        split=name if name in ("train", "eval") else f"eval_{name}",
        tokenizer=names["processing_class"],
        template=getattr(trainer, "chat_template", None),
        text_column=getattr(args, "dataset_text_field", None),
        limit=length_limit(args, bool(names.get("packing"))) if hasattr(args, "max_length") else None,
        keeps_end=getattr(args, "truncation_mode", None) == "keep_end" and not names.get("packing"),
        formatted=names.get("formatting_func") is not None,
    )
