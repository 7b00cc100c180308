"""Preflight of a script: run it up to its first `trainer.train()`, or its own loop's first pass, and check that."""

import os
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from traceback import walk_stack
from typing import Any, NoReturn

from trainguard.compat.patcher import Patcher
from trainguard.compat.script_mode.accelerators import IdleAccelerators
from trainguard.compat.script_mode.models import patch_device_moves, patch_from_pretrained
from trainguard.compat.script_mode.trainers import IdleTrainers
from trainguard.engine.reporter import Reporter
from trainguard.facts.run import Resume
from trainguard.findings import Report, skip
from trainguard.inspection.source import innermost_line, place, raised_at
from trainguard.isolation.confinement import is_confined
from trainguard.preflight.errors import BadInput, Reported, cause, shortened
from trainguard.preflight.harmless.children import Children
from trainguard.preflight.harmless.exits import ending_here
from trainguard.preflight.harmless.journal import undoing_writes
from trainguard.preflight.harmless.no_training import forbid_training
from trainguard.preflight.loops.check import check_loop
from trainguard.preflight.loops.search import FoundLoop, LoopSearch
from trainguard.preflight.scan.preparation import watching_preparation
from trainguard.preflight.trainer import check_into, skip_packed_leak
from trainguard.runtime.callback import TrainGuardCallback
from trainguard.runtime.run_script import launch
from trainguard.settings import Settings, resolve
from trainguard.tracing.kernel_errors import load_failure

_FINDS_LOOPS = (
    "`check` finds a loop that calls the model that it has passed, with its optimizer, to accelerator.prepare or to "
    "trainguard.LoopGuard"
)
_OUTPUT_OPTION = re.compile(r"--output[-_]dir[=\0]([^\0]+)")


class _Checked(BaseException):
    """Ends the script. No `except Exception` stops it."""


def check_script(
    target: str,
    arguments: Sequence[str],
    module: bool,
    reporter: Reporter,
    max_rows: int | None,
    load_weights: bool,
    ignore: Sequence[str] = (),
    *,
    switched_off: list[str] | None = None,
    protected: Sequence[str] = (),
    on_trainer: Callable[[Any], None] = lambda trainer: None,
) -> None:
    """Fills `reporter.report`. Raises `BadInput` where the script does not get as far as training.

    `ignore` is what the command line adds to the settings of the script's own guard. A caller that has written the
    arguments itself tells what it has `switched_off` in them, and which further folders are `protected`.
    """
    switched_off = [] if switched_off is None else switched_off
    outcome: Future[Report] = Future()  # It holds what the check itself raises, which the script must not get to catch.

    process = os.getpid()

    def conclude(check: Callable[[], Report]) -> NoReturn:
        if os.getpid() != process:
            children.end_this_one()
        if not outcome.done():
            try:
                loops.stop()
                outcome.set_result(check())
            except BaseException as error:
                outcome.set_exception(error)
        raise _Checked

    def reporter_with(own: Settings | None) -> Reporter:
        known = Reporter(_settings(own, reporter, ignore), reporter.report)
        if "attn_implementation" in switched_off:
            skip_packed_leak(known, "the script's attention kernel")
        return known

    def check_trainer(trainer: Any) -> Report:
        on_trainer(trainer)
        guards = [each for each in trainer.callback_handler.callbacks if isinstance(each, TrainGuardCallback)]
        known = reporter_with(guards[-1]._settings if guards else None)
        with patcher.lifted():
            return check_into(known, trainer, max_rows)

    def check_own_loop(loop: FoundLoop) -> Report:
        if folder := loop.run.accelerator.project_dir:
            journal.suspect(folder)
        known = reporter_with(loop.settings)
        if accelerators.resumes:
            known.skip("`accelerator.load_state` is not run in a check", Resume)
        with patcher.lifted():
            return check_loop(known, loop, max_rows)

    def stop_training() -> NoReturn:
        loops.end_at_call()
        refuse(f"trains without a Trainer. {_FINDS_LOOPS}")

    def refuse(action: str) -> NoReturn:
        if os.getpid() != process:
            children.end_this_one()
        if not outcome.done():
            where = innermost_line(reversed(list(walk_stack(sys._getframe()))), prefer_own=True)
            outcome.set_exception(BadInput("script", f"the script was stopped, as it {action}", where or target))
        raise _Checked

    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="trainguard-")))
        journal = stack.enter_context(undoing_writes())
        for folder in protected:
            journal.protect(folder)
        for folder in _OUTPUT_OPTION.findall("\0".join(arguments)):
            journal.suspect(folder)
        journal.record(stack.enter_context(Patcher()), unless=is_confined)
        patcher, children = stack.enter_context(Patcher()), Children(journal)
        stack.enter_context(children.watched(patcher, refuse))
        forbid_training(patcher, stack, stop_training)
        trainers = IdleTrainers(
            patcher, scratch, switched_off, journal.protect, lambda trainer: conclude(partial(check_trainer, trainer))
        )
        loops = LoopSearch(patcher, stack, lambda loop: conclude(partial(check_own_loop, loop)), lambda: trainers.built)
        accelerators = IdleAccelerators(patcher, switched_off, loops.note_prepared)
        patch_from_pretrained(patcher, switched_off, trainers.given, weights=load_weights)
        patch_device_moves(patcher)
        stack.enter_context(ending_here())
        failure = None
        try:
            with watching_preparation(reporter):
                launch(target, arguments, module=module)
        except BadInput:
            raise
        except (_Checked, Exception, SystemExit) as error:
            failure = error
        with suppress(_Checked):
            loops.end_at_call()
        if not outcome.done() and (unfed := loops.loop_behind(failure)):
            loops.stop()
            if check_own_loop(unfed).verdict == "fail":  # It has the rows that the exception lacks.
                outcome.set_result(reporter.report)
        if not outcome.done() and (command := children.one_that_trains):
            message = f"the script trains in another process, which was stopped; check what that runs: {command}"
            raise BadInput("script", message, target)
        if not outcome.done() and failure is not None:
            raise _explained(failure, target, reporter, load_weights=load_weights) from failure
    if not outcome.done():
        what = (
            "built a Trainer, but never called its train()" if trainers.built else f"built no Trainer. {_FINDS_LOOPS}"
        )
        raise BadInput("script", f"the script never trains: it ran to its end and {what}", target)
    report = outcome.result()
    if names := ", ".join(dict.fromkeys(switched_off)):
        skip(report, "script", f"switched off for the check, as they need hardware: {names}")


def _settings(own: Settings | None, reporter: Reporter, ignore: Sequence[str]) -> Settings:
    """The script's own guard has already put its arguments before pyproject.toml, as it will in the run."""
    if own is None:
        return reporter.settings
    findings = reporter.report.findings
    findings[:] = [finding for finding in findings if finding.rule not in own.ignore]
    return replace(own, on_error=reporter.settings.on_error, ignore=own.ignore | resolve(ignore=ignore).ignore)


def _explained(error: BaseException, target: str, reporter: Reporter, *, load_weights: bool) -> BadInput:
    where = raised_at(error, prefer_own=True) or target
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        where = place(error.filename, error.lineno)
    if isinstance(error, SystemExit):
        how = f"status {error.code or 0}" if isinstance(error.code, int | None) else repr(shortened(str(error.code)))
        return BadInput("script", f"the script never trains: it exited with {how}", where)
    message = f"the script stopped before training: {cause(error)}"
    if reporter.has_error("labels-degenerate"):
        return Reported("script", message, where)
    if fact := load_failure(error):
        reporter.emit(fact)
        if reporter.has_error("stale-extension"):
            return Reported("script", message, where)
    if not load_weights and " meta" in str(error).lower():
        message += " (the model has no weights here; if the script needs them, pass --load-weights."
        message += f" If it trains without a Trainer: {_FINDS_LOOPS})"
    return BadInput("script", message, where)
