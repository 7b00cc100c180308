"""Compares the model with each checkpoint that it writes or resumes, by the headers of its files."""

import json
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import prod
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from trainguard.checks.monitor import DONE, Monitor
from trainguard.checks.run.facts.resuming import Restart, Resumability, Resume, UnusableCheckpoint
from trainguard.checks.run.facts.saving import Checkpoint
from trainguard.compat.deepspeed_ import parameter_groups
from trainguard.compat.models import full_shape, unwrapped
from trainguard.compat.ownership import user_callback, user_method
from trainguard.compat.shards import is_flattened, local_shard, local_shard_offset
from trainguard.compat.transformers_ import checkpoint_files, resuming, saving, sharded_checkpoints
from trainguard.compat.weight_files import holds_weights
from trainguard.inspection.source import defined_at, describe

Names = tuple[str, ...]


class CheckpointMonitor(Monitor):
    facts = (Checkpoint,)
    live_only = "no checkpoint is written before training"

    def start(self) -> None:
        self.reporter.not_applicable("no Trainer wrote a checkpoint in this process", Checkpoint)

    def saved(self) -> None:
        if (trainer := self.trainer) is None or not trainer.args.should_save:
            return
        folder = saving.checkpoint_folder(trainer)
        own = (
            saving.custom_model_saving(trainer)
            or saving.custom_checkpointing(trainer)
            or user_method(unwrapped(trainer.model), "state_dict")
            or user_callback(trainer, "on_save")
        )
        custom = defined_at(own) if own else None
        headers = _read_headers(folder) if folder.is_dir() else None
        if headers is None and _has_only_shards(trainer, folder):
            self._report_shards(folder, custom)
            return
        if headers is None:
            self.skip("the checkpoint's folder holds no safetensors file to read", Checkpoint)
            return
        trained, missing, empty = _compare(trainer.model, self.run.optimizer, headers)
        if own and missing and headers.other_formats:
            self.skip("some weights may be in files other than safetensors", Checkpoint)
            return
        self.emit(Checkpoint(str(folder), trained, missing, empty, headers.damage, custom, headers.other_formats))

    def _report_shards(self, folder: Path, custom: str | None) -> None:
        if self.trainer.args.process_index:
            return
        if faults := sharded_checkpoints.weight_faults(self.trainer, folder):  # They may be in another rank's folder.
            self.emit(Checkpoint(str(folder), 0, (), (), faults[0], custom, has_shards=True))
        elif (sizes := sharded_checkpoints.stored_sizes(folder)) is not None:
            compared = _compare(self.trainer.model, self.run.optimizer, Headers(sizes))
            self.emit(Checkpoint(str(folder), *compared, None, custom, has_shards=False))
        elif self.trainer.is_deepspeed_enabled:  # Its whole files hold all that its optimizer does.
            self.reporter.checked(Checkpoint)
        else:
            self.skip("the checkpoint's shards are in a format that has no index to read", Checkpoint)


def _has_only_shards(trainer: Any, folder: Path) -> bool:
    """FSDP with a sharded state dict, and ZeRO-3 where it is not told to gather the weights."""
    return _has_shards(folder) and not any(folder.glob("*model.bin*")) and sharded_checkpoints.can_be_read(trainer)


def _has_shards(folder: Path) -> bool:
    return any(folder.glob("global_step*")) or any(folder.glob("pytorch_model_fsdp*"))


class ResumabilityMonitor(Monitor):
    facts = (Resumability,)

    def preflight(self) -> None:
        if self.trainer is None:
            self.skip("the loop does its own saving", Resumability)
            return
        self.reporter.leave_to_run(CheckpointMonitor.live_only, Resumability)
        if isinstance(planned := resuming.planned_resume(self.trainer), UnusableCheckpoint):
            self.emit(planned)
        elif planned is not None:
            found = resuming.read_resumability(self.trainer, planned)
            self._report(replace(found, misshapen=_misshapen(self.trainer.model, planned), planned=True))

    def start(self) -> None:
        self.reporter.not_applicable("no Trainer wrote a whole checkpoint in this process", Resumability)

    def saved(self) -> Any:
        if (trainer := self.trainer) is None or not trainer.args.should_save or trainer.args.save_only_model:
            return DONE
        folder, model = saving.checkpoint_folder(trainer), unwrapped(trainer.model)
        if not folder.is_dir():
            self.skip("the checkpoint is not in the folder that Trainer gives it", Resumability)
            return DONE
        if not saving.has_local_weights(trainer):
            self._report_shards(folder)
            return DONE
        renamed: Names = ()
        if resuming.loads_by_exact_name(model, folder) and (headers := _read_headers(folder)) and not headers.damage:
            renamed = _compare(model, self.run.optimizer, headers, renames=False)[1]
        found = resuming.read_resumability(trainer, folder, renamed)
        own = saving.custom_model_saving(trainer) or saving.custom_checkpointing(trainer)
        # Code that writes further files of weights has a counterpart that reads them, wherever that is.
        self._report(found, own if own and len(_weight_files(folder)) > 1 else None)
        return DONE

    def _report_shards(self, folder: Path) -> None:
        """FSDP and DeepSpeed resume from files of their own, whatever else the folder holds."""
        trainer = self.trainer
        own = saving.custom_checkpointing(trainer) or user_callback(trainer, "on_save")
        if not sharded_checkpoints.can_be_read(trainer):
            self.skip("the checkpoint is written in the background, or its model is sharded past Trainer", Resumability)
        elif own and not _has_shards(folder):
            self.skip(f"the code at {defined_at(own)} may keep the checkpoint's shards elsewhere", Resumability)
        elif not trainer.args.process_index:
            faults = sharded_checkpoints.weight_faults(trainer, folder) + sharded_checkpoints.optimizer_faults(folder)
            found = resuming.read_resumability(trainer, folder)
            self._report(replace(found, adapter_in_plain_model=False, faults=tuple(faults)))

    def _report(self, found: Resumability, own_weights: Any = None) -> None:
        """What Trainer's own code could not resume, code of the user's may. Anything else is judged by the files."""
        trainer = self.trainer
        own_weights = own_weights or user_method(trainer, "_load_from_checkpoint")
        own_weights = own_weights or user_method(unwrapped(trainer.model), "load_state_dict")
        if own_weights and (found.renamed or found.misshapen or found.adapter_in_plain_model or found.faults):
            self.skip(f"only the code at {defined_at(own_weights)} may know how to resume the weights", Resumability)
            found = replace(found, renamed=(), misshapen=(), adapter_in_plain_model=False, faults=())
        if found.refused and (own := user_method(trainer, "_load_optimizer_and_scheduler")):
            self.skip(f"only the code at {defined_at(own)} may know how to resume the optimizer", Resumability)
            found = replace(found, refused={})
        self.emit(found)


class ResumeMonitor(Monitor):
    facts = (Resume, Restart)

    def prepare(self) -> None:
        self.reporter.not_applicable("no Trainer resumes a checkpoint in this process", Resume)

    def preflight(self) -> None:
        planned = None if self.trainer is None else resuming.planned_resume(self.trainer)
        if isinstance(planned, UnusableCheckpoint):
            self.skip("there is no whole checkpoint to compare the job with", Resume)
        elif planned is not None:
            self._report(self.trainer, planned)

    def start(self) -> None:
        trainer = self.trainer
        if trainer is not None and trainer.args.process_index == 0 and (folder := resuming.running_resume(trainer)):
            self._report(trainer, folder)
        elif trainer is not None and not trainer.state.global_step and not is_flattened(trainer.model):
            for folder, step in resuming.unfinished_runs(trainer):
                if _has_weights_of(trainer.model, folder):
                    self.emit(Restart(str(folder), step, trainer.state.max_steps))

    def _report(self, trainer: Any, folder: Path) -> None:
        if (step := checkpoint_files.saved_step(folder)) is None:
            self.skip("the checkpoint's trainer_state.json cannot be read here", Resume)
            return
        saved, now = resuming.step_sizes(trainer, folder, live=self.live)
        if saved is None:
            self.skip("the checkpoint does not tell its batch size", Resume)
        restored = resuming.has_optimizer_state(folder) or bool(user_method(trainer, "_load_optimizer_and_scheduler"))
        skips = not trainer.args.ignore_data_skip and step > 0
        self.emit(Resume(str(folder), step, restored, self._unloaded(trainer, folder), saved, now, skips))

    def _unloaded(self, trainer: Any, folder: Path) -> tuple[str, ...]:
        model = unwrapped(trainer.model)
        own = user_method(trainer, "_load_from_checkpoint") or user_method(model, "load_state_dict")
        headers = None if own or not saving.has_local_weights(trainer) else _read_headers(folder)
        if headers is None or headers.damage or headers.other_formats:
            self.skip("the resumed weights do not come from safetensors files alone", Resume)
            return ()
        exact = resuming.loads_by_exact_name(model, folder) and not saving.saved_adapters(model)
        renames = not exact or resuming.was_built_from(model, folder)
        return _compare(model, self.run.optimizer, headers, renames=renames)[1]


@dataclass
class Headers:
    sizes: dict[str, int] = field(default_factory=dict)
    """The number of elements of each stored tensor."""
    packed: set[str] = field(default_factory=set)
    """The tensors of whole numbers, which may hold several values in each element."""
    damage: str | None = None
    other_formats: bool = False
    """Weights may also be in files that have no header to read."""


def _read_headers(folder: Path) -> Headers | None:
    """None if the weights are not in safetensors files."""
    files = {*folder.glob("*.safetensors"), *folder.glob("*/*.safetensors")}
    headers = Headers()
    headers.other_formats = any(path.suffix != ".safetensors" for path in _weight_files(folder))
    path = folder
    try:
        for path in folder.glob("*.safetensors.index.json"):
            files |= {folder / name for name in json.loads(path.read_bytes())["weight_map"].values()}
        for path in sorted(files):
            with safe_open(path, framework="numpy") as file:
                for name in file.keys():  # noqa: SIM118 (it is no mapping)
                    headers.sizes[name] = prod(file.get_slice(name).get_shape())
                    if file.get_slice(name).get_dtype().startswith(("I", "U")):
                        headers.packed.add(name)
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        headers.damage = f"{path.name} ({describe(error)})"
    return None if headers.other_formats and not files else headers


def _weight_files(folder: Path) -> list[Path]:
    paths = (*folder.glob("*"), *folder.glob("*/*"))
    return list(filter(holds_weights, paths))


def _misshapen(model: Any, folder: Path) -> Names:
    """Resuming raises for them. Only trained ones count, as a check does not build the others as a quantiser would."""
    model, headers = unwrapped(model), _read_headers(folder)
    adapters = saving.saved_adapters(model)
    if headers is None or len(adapters) > 1:
        return ()
    stored = {saving.stored_name(key, adapters): n for key, n in headers.sizes.items() if key not in headers.packed}
    trained = {saving.stored_name(name, adapters): p for name, p in model.named_parameters() if p.requires_grad}
    return tuple(
        name
        for name, tensor in trained.items()
        if stored.get(name, 0) not in (0, prod(full_shape(tensor))) and not saving.is_condensed(name, adapters)
    )


def _has_weights_of(model: Any, folder: Path) -> bool:
    """By one small trained matrix."""
    model = unwrapped(model)
    adapters = saving.saved_adapters(model)
    trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad and len(full_shape(p)) > 1]
    if not trained:
        return False
    name, weight = min(reversed(trained), key=lambda pair: (not pair[0].count("lora_B"), prod(full_shape(pair[1]))))
    if (start := local_shard_offset(weight)) is None:
        return False
    part = local_shard(weight).flatten().cpu()
    with suppress(OSError, SafetensorError):
        for path in folder.glob("*.safetensors"):
            with safe_open(path, framework="pt") as file:
                for key in file.keys():  # noqa: SIM118
                    if saving.stored_name(key, adapters) == saving.stored_name(name, adapters):
                        stored = file.get_tensor(key).flatten()[start : start + len(part)]
                        return bool(stored.any()) and stored.to(part).equal(part)
    return False


def _compare(model: Any, optimizer: Any, headers: Headers, *, renames: bool = True) -> tuple[int, Names, Names]:
    """How many tensors are trained, those of them that are missing, and the stored ones that are empty.

    With `renames`, stored tensors of unknown name stand in for absent ones if they are large enough together.
    """
    model = unwrapped(model)
    adapters = saving.saved_adapters(model)
    stored = {saving.stored_name(name, adapters): size for name, size in headers.sizes.items()}
    names: dict[Any, list[str]] = defaultdict(list)
    sizes, trainable, held = {}, {}, set()
    in_optimizer = {id(p) for group in parameter_groups(optimizer) for p in group["params"]}
    for name, tensor in (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)):
        key, short = saving.memory_of(tensor), saving.stored_name(name, adapters)
        names[key].append(short)
        sizes[short] = 0 if saving.is_condensed(short, adapters) else prod(full_shape(tensor))
        if tensor.requires_grad and sizes[short] and name not in saving.never_saved(model):
            trainable[key] = short
            held |= {key} if id(tensor) in in_optimizer else set()
    # An optimizer that holds none of them works on flattened or master copies.
    trained = {key: name for key, name in trainable.items() if key in held or not held}
    missing = [name for key, name in trained.items() if not any(alias in stored for alias in names[key])]
    unknown = sum(size for name, size in stored.items() if name not in sizes)
    if renames and unknown >= sum(sizes[name] for name in missing):
        missing = []
    empty = [name for name, size in stored.items() if size == 0 and sizes.get(name)]
    return len(trained), tuple(missing), tuple(empty)
