"""Checks that Trainer could resume from the requested checkpoint, or from the first one that it writes."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from trainguard.checks.monitor import DONE, Monitor
from trainguard.checks.run.facts.resuming import Resumability, UnusableCheckpoint
from trainguard.checks.run.readers.checkpoint_contents import (
    Names,
    compare_with_model,
    has_shards,
    misshapen_tensors,
    read_headers,
    weight_files,
)
from trainguard.compat.models import unwrapped
from trainguard.compat.ownership import user_callback, user_method
from trainguard.compat.peft_ import loads_by_state_dict
from trainguard.compat.transformers_ import resuming, saving, sharded_checkpoints
from trainguard.inspection.source import defined_at
from trainguard.isolation.dry_run import DryRun, Unavailable, user_code


class ResumabilityMonitor(Monitor):
    facts = (Resumability,)

    def preflight(self) -> None:
        if self.trainer is None:
            self.skip("the loop has custom saving code", Resumability)
            return
        self.reporter.leave_to_run("no checkpoint is written before training", Resumability)
        if isinstance(planned := resuming.planned_resume(self.trainer), UnusableCheckpoint):
            self.emit(planned)
        elif planned is not None:
            found = resuming.read_resumability(self.trainer, planned)
            self._report(replace(found, misshapen=misshapen_tensors(self.trainer.model, planned), planned=True))

    def saved(self) -> Any:
        if (trainer := self.trainer) is None or not trainer.args.should_save or trainer.args.save_only_model:
            return DONE
        folder, model = saving.checkpoint_folder(trainer), unwrapped(trainer.model)
        if not folder.is_dir():
            self.skip("the checkpoint is not in the folder that Trainer chose for it", Resumability)
            return DONE
        if not saving.has_local_weights(trainer):
            self._report_shards(folder)
            return DONE
        renamed: Names = ()
        if resuming.loads_by_exact_name(model, folder) and (headers := read_headers(folder)) and not headers.damage:
            renamed = compare_with_model(model, self.run.optimizer, headers, renames=False)[1]
        found = resuming.read_resumability(trainer, folder, renamed)
        found = replace(found, state_dict_at=self._state_dict_without_adapter(model))
        custom = saving.custom_model_saving(trainer) or saving.custom_checkpointing(trainer)
        # Custom code that writes extra weight files presumably has a counterpart that reads them.
        self._report(found, custom if custom and len(weight_files(folder)) > 1 else None)
        return DONE

    def _state_dict_without_adapter(self, model: Any) -> str | None:
        """Where the user's `state_dict` is, if PEFT needs the adapter's names from it and would find none."""
        if not (custom := user_method(model, "state_dict")) or not loads_by_state_dict(model):
            return None

        def names() -> list[str]:
            with user_code():
                return list(model.state_dict())

        try:
            found = set(DryRun().run(names))
        except Unavailable as reason:
            self.skip(f"the model's own state_dict cannot be tried in a dry run ({reason})", Resumability)
            return None
        trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
        return defined_at(custom) if trained and found.isdisjoint(trained) else None

    def _report_shards(self, folder: Path) -> None:
        """FSDP and DeepSpeed resume from their shards, whatever else is in the folder."""
        trainer = self.trainer
        custom = saving.custom_checkpointing(trainer) or user_callback(trainer, "on_save")
        if not sharded_checkpoints.can_be_read(trainer):
            self.skip(
                "the checkpoint is written in the background, or its model is sharded outside Trainer", Resumability
            )
        elif custom and not has_shards(folder):
            self.skip(f"the code at {defined_at(custom)} may keep the checkpoint's shards elsewhere", Resumability)
        elif not trainer.args.process_index:
            faults = sharded_checkpoints.weight_faults(trainer, folder) + sharded_checkpoints.optimizer_faults(folder)
            found = resuming.read_resumability(trainer, folder)
            self._report(replace(found, adapter_in_plain_model=False, faults=tuple(faults)))

    def _report(self, found: Resumability, custom_loading: Any = None) -> None:
        """Custom code may be able to resume what Trainer cannot, so those faults are skipped."""
        trainer = self.trainer
        custom_loading = custom_loading or user_method(trainer, "_load_from_checkpoint")
        custom_loading = custom_loading or user_method(unwrapped(trainer.model), "load_state_dict")
        of_weights = found.renamed, found.misshapen, found.adapter_in_plain_model, found.faults, found.state_dict_at
        if custom_loading and any(of_weights):
            self.skip(f"custom code at {defined_at(custom_loading)} may be able to resume the weights", Resumability)
            found = replace(
                found, renamed=(), misshapen=(), adapter_in_plain_model=False, faults=(), state_dict_at=None
            )
        if found.refused and (custom := user_method(trainer, "_load_optimizer_and_scheduler")):
            self.skip(f"custom code at {defined_at(custom)} may be able to resume the optimizer", Resumability)
            found = replace(found, refused={})
        self.emit(found)
