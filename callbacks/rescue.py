"""A guard that, on the first error, saves the step's batches and the last good state under `<output_dir>/_rescue`.

trainer = Trainer(..., callbacks=[Rescue()])
trainer.train(resume_from_checkpoint="<output_dir>/_rescue")   # once the fault is fixed

An error is raised before the update, so the weights are those of the step before. The random state is not saved. For
one device or DDP: findings arrive on rank 0 only, so the batches are rank 0's, and `finding.json` names the rows.
The batches are training data: delete the folder before you upload the output folder.
"""

import json
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from trainguard import Finding, TrainGuardCallback, rule


class Rescue(TrainGuardCallback):
    def __init__(self, *, rules: Iterable[Any] = (), **settings: Any) -> None:
        super().__init__(rules=[*rules, rule("rescue/keep-batches")(self._keep)], **settings)
        self._batches: list[Any] = []
        self._step: int | None = None
        self._run: tuple[Path, Any, dict[str, Any]] | None = None

    def _keep(self, context: Any) -> None:
        same_step = context.split == "train" and context.step == self._step
        self._batches = [*self._batches, context.batch] if same_step else [context.batch]
        self._step = context.step

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._run = Path(args.output_dir) / "_rescue", state, kwargs
        super().on_train_begin(args, state, control, **kwargs)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        super().on_train_end(args, state, control, **kwargs)
        self._batches, self._run = [], None  # So that `del trainer` frees the model.

    def on_finding(self, finding: Finding) -> None:
        if finding.severity != "error" or self._run is None:
            return
        (folder, state, parts), self._run = self._run, None
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "finding.json").write_text(json.dumps(asdict(finding), indent=2, default=str), encoding="utf-8")
        torch.save([dict(batch) if hasattr(batch, "keys") else batch for batch in self._batches], folder / "batches.pt")
        if hasattr(parts["model"], "save_pretrained"):
            parts["model"].save_pretrained(folder)
        else:
            torch.save(parts["model"].state_dict(), folder / "pytorch_model.bin")
        torch.save(parts["optimizer"].state_dict(), folder / "optimizer.pt")
        torch.save(parts["lr_scheduler"].state_dict(), folder / "scheduler.pt")
        state.save_to_json(str(folder / "trainer_state.json"))
