"""How each tool is attached to a Trainer, and how its alarms are read afterwards."""

import contextlib
import io
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from transformers import IntervalStrategy, TrainerCallback
from transformers.debug_utils import DebugUnderflowOverflow

import trainguard

Alarms = list[tuple[str, str]]  # the tool's own code for the check, and its message: warnings and worse
Reader = Callable[[], Alarms]


@dataclass(frozen=True)
class Tool:
    attach: Callable[[Any], Reader]
    module: str = "torch"

    @property
    def present(self) -> bool:
        return find_spec(self.module) is not None


def _trainguard(trainer: Any) -> Reader:
    callback = trainguard.attach(trainer)
    return lambda: [(found.rule, found.message) for found in callback.report.findings if found.severity != "note"]


def _plain_batches(trainer: Any) -> None:
    """guardtower and trainproof read only a `dict`, and Transformers' collators return a `BatchEncoding`."""
    collate = trainer.data_collator
    trainer.data_collator = lambda rows: dict(batch) if isinstance(batch := collate(rows), Mapping) else batch


def _guardtower(trainer: Any) -> Reader:
    import guardtower
    from guardtower.integrations.huggingface import GuardtowerCallback

    _plain_batches(trainer)
    callback = GuardtowerCallback(verbose=False)
    monitor = guardtower.monitor(trainer.model, on_nonfinite="raise")

    class Monitor(TrainerCallback):
        def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
            trainer.model.zero_grad()  # the audit leaves its gradients behind
            monitor.__enter__()

    trainer.add_callback(callback)
    trainer.add_callback(Monitor())

    def read() -> Alarms:
        report = callback.report
        return [] if report is None else [(found.check, found.message) for found in report.errors + report.warnings]

    return read


def _trainproof(trainer: Any) -> Reader:
    from trainproof.epoch import check_epoch
    from trainproof.integrations.hf import TrainproofCallback
    from trainproof.preflight import check_tokenizer

    printed = io.StringIO()

    class Recorded(TrainproofCallback):
        """The checks before step 1 are only printed."""

        def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
            with contextlib.redirect_stdout(printed):
                super().on_train_begin(*args, **kwargs)

    _plain_batches(trainer)
    trainer.args.logging_strategy, trainer.args.logging_steps = IntervalStrategy.STEPS, 1
    trainer.args.logging_nan_inf_filter = False
    trainer.add_callback(Recorded(check_every=10, objective_check=True))

    def read() -> Alarms:
        found = [] if trainer.processing_class is None else check_tokenizer(trainer.processing_class)
        if trainer.state.log_history:
            log = Path(trainer.args.output_dir, "trainer_state.json")
            trainer.state.save_to_json(log)
            found += check_epoch(log)["findings"]
        alarms = [(each["id"], each["message"]) for each in found if each["level"] in ("WARN", "FAIL")]
        messages = re.findall(r"\[FAIL\] (.*)", printed.getvalue())
        return alarms + [(re.sub(r"\d+", "N", message), message) for message in messages]

    return read


def _torch_audit(trainer: Any) -> Reader:
    from torch_audit import Auditor, Severity

    advice = {"TA200", "TA201", "TA202", "TA203", "TA400", "TA401", "TA402", "TA403", "TA404"}
    auditor = Auditor(trainer.model, every_n_steps=1, ignore_rules=advice)

    class Audit(TrainerCallback):
        def on_train_begin(self, *args: Any, optimizer: Any, **kwargs: Any) -> None:
            auditor.optimizer = optimizer
            auditor.autopatch()

    trainer.add_callback(Audit())
    trainer.accelerator.backward = _audited_backward(trainer, auditor)
    return lambda: [(found.rule_id, found.message) for found in auditor.findings if found.severity >= Severity.WARN]


def _audited_backward(trainer: Any, auditor: Any) -> Callable[..., None]:
    """`autopatch` leaves out the backward phase, whose wrapper wants an object with a `backward` method."""
    backward = trainer.accelerator.backward
    return lambda loss, **kwargs: auditor.backward(SimpleNamespace(backward=backward), loss, **kwargs)


def _detect_anomaly(trainer: Any) -> Reader:
    class Detect(TrainerCallback):
        """The switch is process-wide, so it is on only during this trainer's steps."""

        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            torch.autograd.set_detect_anomaly(True, check_nan=True)

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            torch.autograd.set_detect_anomaly(False)

    trainer.add_callback(Detect())
    return list


def _underflow_overflow(trainer: Any) -> Reader:
    DebugUnderflowOverflow(trainer.model)
    return list


PLAIN = "Trainer"
TOOLS = {
    PLAIN: Tool(lambda trainer: list),
    "trainguard": Tool(_trainguard),
    "guardtower": Tool(_guardtower, "guardtower"),
    "trainproof": Tool(_trainproof, "trainproof"),
    "torch-audit": Tool(_torch_audit, "torch_audit"),
    "detect_anomaly": Tool(_detect_anomaly),
    "DebugUnderflowOverflow": Tool(_underflow_overflow),
}
