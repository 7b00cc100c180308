"""The checkpoint that a Trainer has just written under FSDP or DeepSpeed (transformers 5.27, deepspeed 0.20).

Only the files of the first machine's ranks are expected, as the others may write to disks of their own.
"""

import os
import re
from math import prod
from pathlib import Path
from typing import Any

from trainguard.compat.transformers_.checkpoint_files import file_faults, missing_shards

_FSDP_FILE, _FSDP_FOLDER = "pytorch_model_fsdp.bin", "pytorch_model_fsdp_0"


def can_be_read(trainer: Any) -> bool:
    """DeepSpeed can be told to write in the background."""
    if trainer.is_deepspeed_enabled:
        writer = getattr(trainer.model_wrapped, "checkpoint_engine", None)
        return not (hasattr(writer, "is_decoupled") and writer.is_decoupled())  # type: ignore[union-attr]
    return bool(trainer.is_fsdp_enabled)


def weight_faults(trainer: Any, folder: Path) -> list[str]:
    """What is wrong with the files from which Trainer resumes the model. ZeRO saves weights with the optimizer."""
    if trainer.is_deepspeed_enabled:
        return _deepspeed_faults(trainer.model_wrapped, folder)
    if (folder / _FSDP_FOLDER).is_dir():
        return _distributed_faults(folder / _FSDP_FOLDER)
    return list(file_faults(folder, sorted(folder.glob("pytorch_model_fsdp*.bin")) or [folder / _FSDP_FILE]))


def optimizer_faults(folder: Path) -> list[str]:
    """A checkpoint may be without the optimizer's state."""
    faults = list(file_faults(folder, [*folder.glob("optimizer.bin"), *folder.glob("scheduler.pt")]))
    return faults + [fault for shards in sorted(folder.glob("optimizer_*/")) for fault in _distributed_faults(shards)]


def stored_sizes(folder: Path) -> dict[str, int] | None:
    """The number of elements of each tensor in FSDP's sharded state dict. None if the folder has none."""
    if not (folder / _FSDP_FOLDER).is_dir():
        return None
    entries = _metadata(folder / _FSDP_FOLDER).state_dict_metadata.items()
    return {name.removeprefix("model."): prod(entry.size) for name, entry in entries if hasattr(entry, "size")}


def _local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)


def _deepspeed_faults(engine: Any, folder: Path) -> list[str]:
    if not any(folder.glob("global_step*/*_model_states.pt")):
        return ["it has no model states in a global_step folder"]
    if engine.save_zero_checkpoint and not any(folder.glob("global_step*/*_optim_states.pt")):
        return ["it has no optimizer states in its global_step folder"]
    return [*missing_shards(folder, _local_ranks()), *file_faults(folder, sorted(folder.glob("global_step*/*.pt")))]


def _metadata(shards: Path) -> Any:
    """It is a pickle, so this is only for a file that the run itself has written."""
    from torch.distributed.checkpoint import FileSystemReader

    return FileSystemReader(shards).read_metadata()


def _distributed_faults(shards: Path) -> list[str]:
    try:
        places = _metadata(shards).storage_data.values()
    except Exception:  # Unpickling may raise anything.
        return [f"{shards.name}/.metadata is {'cut off or damaged' if (shards / '.metadata').exists() else 'missing'}"]
    ends: dict[str, int] = {}
    for place in places:
        ends[place.relative_path] = max(ends.get(place.relative_path, 0), place.offset + place.length)
    faults = []
    for name, end in sorted(ends.items()):
        if (writer := re.match(r"__(\d+)_", name)) and int(writer[1]) < _local_ranks():
            if not (shards / name).is_file():
                faults.append(f"{shards.name}/{name} is missing")
            elif (shards / name).stat().st_size < end:
                faults.append(f"{shards.name}/{name} is cut off")
    return faults
