"""One run of a user's script under preflight, and what to say of how it ended."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from trainguard.compat.patcher import Patcher
from trainguard.compat.script_mode.devices import patch_device_moves
from trainguard.compat.script_mode.models import patch_from_pretrained
from trainguard.compat.script_mode.trainers import IdleTrainers
from trainguard.engine.reporter import Reporter
from trainguard.findings import skip
from trainguard.inspection.source import place, raised_at
from trainguard.preflight.errors import BadInput, Reported, cause, shortened
from trainguard.preflight.scan.preparation import watching_preparation
from trainguard.preflight.trainer import check_into
from trainguard.runtime.callback import TrainGuardCallback
from trainguard.runtime.run_script import launch
from trainguard.settings import Settings
from trainguard.tracing.kernel_errors import load_failure

_PACKED_LEAK = "packed-sample-leak"


class _Checked(BaseException):
    """Ends the script. No `except Exception` stops it."""


class ScriptRun:
    def __init__(self, target: str, reporter: Reporter, *, max_rows: int | None, load_weights: bool) -> None:
        self._target, self._reporter, self._max_rows, self._load_weights = target, reporter, max_rows, load_weights
        self._patcher = Patcher()
        self._switched_off: list[str] = []
        self._reached_training = False
        self._failure: BaseException | None = None
        """What the check itself raised. The script must not get to catch it."""

    def run(self, arguments: Sequence[str], *, module: bool) -> None:
        with tempfile.TemporaryDirectory(prefix="trainguard-") as scratch, ExitStack() as cleanup:
            cleanup.callback(self._patcher.undo)
            trainers = IdleTrainers(Path(scratch), cleanup, self._switched_off, self._check)
            trainers.install(self._patcher)
            patch_from_pretrained(self._patcher, self._switched_off, weights=self._load_weights)
            patch_device_moves(self._patcher)
            try:
                with watching_preparation(self._reporter):
                    launch(self._target, arguments, module=module)
            except BadInput:
                raise
            except (_Checked, Exception, SystemExit) as error:
                if not self._reached_training:
                    raise self._explained(error) from error
        if self._failure is not None:
            raise self._failure
        if not self._reached_training:
            what = "built a Trainer, but never called its train()" if trainers.built else "built no Trainer"
            raise BadInput("script", f"the script never trains: it ran to its end and {what}", self._target)
        if names := ", ".join(dict.fromkeys(self._switched_off)):
            skip(self._reporter.report, "script", f"switched off for the check, as they need hardware: {names}")

    def _check(self, trainer: Any) -> NoReturn:
        if not self._reached_training:
            self._reached_training = True
            try:
                settings = self._settings(trainer)
                if "attn_implementation" in self._switched_off:
                    # The job's own kernel keeps packed documents apart, and the stand-in for it proves nothing.
                    settings = replace(settings, ignore=settings.ignore | {_PACKED_LEAK})
                    reason = "the script's attention kernel does not run in a check; the live guard judges it"
                    skip(self._reporter.report, _PACKED_LEAK, reason)
                with self._patcher.lifted():
                    check_into(Reporter(settings, self._reporter.report), trainer, self._max_rows)
            except BaseException as error:
                self._failure = error
        raise _Checked

    def _settings(self, trainer: Any) -> Settings:
        """The settings of the script's own guard, with the command line's added."""
        given = self._reporter.settings
        guards = [each for each in trainer.callback_handler.callbacks if isinstance(each, TrainGuardCallback)]
        if not guards:
            return given
        own = guards[-1]._settings
        findings = self._reporter.report.findings
        findings[:] = [finding for finding in findings if finding.rule not in own.ignore]
        return replace(
            given, rules=own.rules, ignore=own.ignore | given.ignore, severity={**own.severity, **given.severity}
        )

    def _explained(self, error: BaseException) -> BadInput:
        where = raised_at(error, prefer_own=True) or self._target
        if isinstance(error, SyntaxError) and error.filename and error.lineno:
            where = place(error.filename, error.lineno)
        if isinstance(error, SystemExit):
            how = (
                f"status {error.code or 0}" if isinstance(error.code, int | None) else repr(shortened(str(error.code)))
            )
            return BadInput("script", f"the script never trains: it exited with {how}", where)
        message = f"the script stopped before training: {cause(error)}"
        if fact := load_failure(error):
            self._reporter.emit(fact)
            if self._reporter.has_error("stale-extension"):
                return Reported("script", message, where)
        if not self._load_weights and " meta" in str(error).lower():
            message += " (the model has no weights here; if the script needs them, pass --load-weights)"
        return BadInput("script", message, where)
