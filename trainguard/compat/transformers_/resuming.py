"""How a Trainer resumes. Needed while callbacks are not told of it (transformers 5.27)."""

import inspect
import json
import os
import traceback
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

from trainguard.checks.run.facts.resuming import Resumability, StepSize, UnusableCheckpoint
from trainguard.compat.models import unwrapped
from trainguard.compat.ownership import user_method
from trainguard.compat.transformers_ import checkpoint_files
from trainguard.compat.transformers_.real_run import real_run
from trainguard.compat.transformers_.saved_arguments import pickled_fields

RESTORES_BATCH_SIZE = int(transformers.__version__.split(".")[0]) < 5
"""Whether a resumed run takes the checkpoint's batch size, whatever its arguments say. True in 4.57 only."""


def running_resume(trainer: Any) -> Path | None:
    """The checkpoint that the training loop further up the stack was given."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if "resume_from_checkpoint" in frame.f_code.co_varnames and frame.f_locals.get("self") is trainer:
            folder = frame.f_locals.get("resume_from_checkpoint")
            return Path(folder) if isinstance(folder, str | Path) else None
    return None


def planned_resume(trainer: Any) -> Path | UnusableCheckpoint | None:
    """What `train` will find when it is given its argument `resume_from_checkpoint`."""
    run = real_run(trainer)
    if run.resume is None or run.resume is False:
        return None
    asked, output = run.resume is True or str(run.resume), Path(run.output_dir)
    if isinstance(asked, bool):
        folder = next(iter(checkpoint_files.checkpoints_in(output)), None)
    else:
        folder = Path(asked) if os.path.isdir(asked) else None  # noqa: PTH112 (false for "" and for an overlong name)
    faults: list[str] = []
    if folder is not None:
        own = user_method(trainer, "_load_from_checkpoint")
        faults = [*([] if own else checkpoint_files.weight_faults(folder)), *checkpoint_files.state_faults(folder)]
        if not faults:
            return folder
    places = [output] if folder is None else [folder, folder.parent, output]
    whole = next(filter(None, map(checkpoint_files.last_complete, places)), None)
    certain = folder is not None or not user_method(trainer, "train")
    return UnusableCheckpoint(
        asked, str(output), str(folder) if folder else None, tuple(faults), str(whole) if whole else None, certain
    )


def unfinished_runs(trainer: Any) -> Iterator[tuple[Path, int]]:
    """The model's source checkpoint and the latest in `output_dir`, if a run with equal `max_steps` stopped there."""
    output = trainer.args.output_dir
    origin = getattr(unwrapped(trainer.model), "name_or_path", None)
    for folder in {Path(each) for each in (origin, Path(output).is_dir() and get_last_checkpoint(output)) if each}:
        try:
            state = json.loads((folder / "trainer_state.json").read_bytes())
            is_last = Path(get_last_checkpoint(folder.parent) or folder).name == folder.name
            if (
                is_last
                and 0 < state["global_step"] < state["max_steps"] == trainer.state.max_steps
                and has_optimizer_state(folder)
            ):
                yield folder, state["global_step"]
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            continue


def will_shuffle(trainer: Any) -> bool:
    """For a check, which has no loader to ask."""
    is_stream = isinstance(trainer.train_dataset, torch.utils.data.IterableDataset)
    is_ordered = getattr(trainer.args, "train_sampling_strategy", None) == "sequential"
    return not (is_stream or is_ordered or user_method(trainer, "get_train_dataloader", "_get_train_sampler"))


def has_optimizer_state(folder: Path) -> bool:
    if any(folder.glob("global_step*")):
        return True  # DeepSpeed keeps its own, and raises if it is not there.
    return any(folder.glob("*optimizer*")) and (folder / "scheduler.pt").is_file()


def loads_by_exact_name(model: Any, folder: Path) -> bool:
    """A single weights file goes straight into `load_state_dict`, without the renaming of `from_pretrained`."""
    hooked = any(module._load_state_dict_pre_hooks for module in model.modules())
    return (folder / "model.safetensors").is_file() and not hooked


def read_resumability(trainer: Any, folder: Path, renamed: tuple[str, ...] = ()) -> Resumability:
    return Resumability(str(folder), _would_miss_adapter(unwrapped(trainer.model), folder), renamed, _refused(folder))


def _would_miss_adapter(model: Any, folder: Path) -> bool:
    """Trainer reads an adapter's files only for a `PeftModel`."""
    has_whole_weights = any(folder.glob("model*.safetensors")) or any(folder.glob("pytorch_model*.bin"))
    return (
        any(folder.glob("adapter_model.*")) and not has_whole_weights and not transformers.trainer._is_peft_model(model)
    )


def _refused(folder: Path) -> dict[str, tuple[str, ...]]:
    """Only the files' pickles are read, and nothing is unpickled."""
    names = ("optimizer.pt", "optimizer.bin", "scheduler.pt")
    files = [folder / name for name in names if zipfile.is_zipfile(folder / name)]
    found = {file.name: torch.serialization.get_unsafe_globals_in_checkpoint(file) for file in files}
    return {name: tuple(sorted(classes)) for name, classes in found.items() if classes}


def was_built_from(model: Any, folder: Path) -> bool:
    origin = getattr(unwrapped(model), "name_or_path", None)
    return bool(origin) and Path(str(origin)).resolve() == folder.resolve()


def step_sizes(trainer: Any, folder: Path, *, live: bool) -> tuple[StepSize | None, StepSize]:
    """The batch settings of the saved run and of this one. Preflight does not know the number of processes."""
    args = trainer.args
    processes = len(list(folder.glob("rng_state*.pth"))) or args.world_size
    batch = trainer._train_batch_size if live else args.per_device_train_batch_size
    now = StepSize(batch, args.gradient_accumulation_steps, args.world_size if live else processes)
    numbers = _pickled_numbers(folder / "training_args.bin")
    if not {"per_device_train_batch_size", "gradient_accumulation_steps"} <= numbers.keys():
        return None, now
    if RESTORES_BATCH_SIZE and not live:
        batch = numbers["per_device_train_batch_size"]
        now = StepSize(batch, args.gradient_accumulation_steps, processes)
    if args.auto_find_batch_size or (live and batch != args.train_batch_size):
        saved = batch  # The Trainer has taken it from the checkpoint.
    else:
        saved = numbers["per_device_train_batch_size"] * (max(numbers.get("_n_gpu", 1), 1) if live else 1)
    return StepSize(saved, numbers["gradient_accumulation_steps"], processes), now


def _pickled_numbers(path: Path) -> dict[str, int]:
    return {key: value for key, value in reversed(pickled_fields(path)) if isinstance(value, int)}
