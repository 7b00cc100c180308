"""Runs a Trainer's custom saving code in a dry run, for which it has no mode itself (transformers 5.27)."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from trainguard.compat.patcher import Patcher
from trainguard.compat.transformers_.saving import memory_of


def prepare(trainer: Any, folder: str, patcher: Patcher) -> None:
    """The trainer saves below the folder, and publishes nothing."""
    trainer.args.output_dir, trainer.args.push_to_hub = str(Path(folder, "run")), False
    # These two open their files without Python's audit hook, and not every system can sandbox that.
    patcher.wrap(torch.serialization, "_open_zipfile_writer", _opening_first(0))
    patcher.wrap(safetensors.torch, "serialize_file", _opening_first(1))


def save(trainer: Any, *, checkpoint: bool) -> None:
    if checkpoint:
        trainer._save_checkpoint(trainer.model, None)
    else:
        trainer.save_model(trainer.args.output_dir)


def shrinker() -> Callable[[torch.Tensor], torch.Tensor]:
    """Returns a function that maps a weight to a tiny tensor, which is tied or non-contiguous if the weight is."""
    made: dict[Any, torch.Tensor] = {}

    def shrink(tensor: torch.Tensor) -> torch.Tensor:
        shape = [min(size, 2) for size in tensor.shape]
        strided = tensor.layout == torch.strided and not tensor.is_contiguous()
        small = torch.zeros([*shape, 1 + strided], dtype=tensor.dtype, device="cpu")[..., 0]
        small = made.setdefault(memory_of(tensor), small)
        return nn.Parameter(small, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else small

    return shrink


def _opening_first(place: int) -> Callable[..., Any]:
    def around(write: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if isinstance(target := args[place] if len(args) > place else None, str | os.PathLike):
            Path(target).open("ab").close()
        return write(*args, **kwargs)

    return around
