"""Preflight of a script: runs it up to `trainer.train()` or a custom loop's first forward pass, and checks that."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from trainguard.checks.run.facts.resuming import Resume
from trainguard.compat.hook_lookup import missing_for_scripts
from trainguard.compat.patcher import Patcher
from trainguard.compat.script_mode.accelerators import IdleAccelerators
from trainguard.compat.script_mode.models import patch_device_moves, patch_from_pretrained
from trainguard.compat.script_mode.quantized import QuantizedLayers
from trainguard.compat.script_mode.trainers import IdleTrainers
from trainguard.compat.script_mode.unsloth_ import UnslothNeedsDeviceError, refuse_unsloth
from trainguard.core.findings import skip
from trainguard.core.settings import Settings
from trainguard.engine.bad_input import BadInput, Reported, cause, shortened
from trainguard.engine.reporter import Reporter
from trainguard.inspection.source import causes, place, raised_at
from trainguard.memory import gpus
from trainguard.preflight.beside_a_gpu import HostData
from trainguard.preflight.loops.check import check_loop
from trainguard.preflight.loops.search import FoundLoop, LoopSearch
from trainguard.preflight.private_view import recording_problem
from trainguard.preflight.scan.preparation import watching_preparation
from trainguard.preflight.script_settings import apply_to_earlier_findings, with_script_guard
from trainguard.preflight.side_effects.children import stop_in_child
from trainguard.preflight.side_effects.no_training import forbid_training
from trainguard.preflight.side_effects.no_uploads import forbid_uploads
from trainguard.preflight.trainer import check_into, skip_packed_leak
from trainguard.runtime.callback import TrainGuardCallback
from trainguard.runtime.run_script import launch
from trainguard.sandbox import inside
from trainguard.tracing.kernel_errors import load_failure

_CUSTOM_LOOP_ADVICE = (
    "To check a custom training loop, pass its model and optimizer to accelerator.prepare or trainguard.LoopGuard, "
    "and call that model"
)
_USE_RUN = "If it is an inference script, use `trainguard run` instead, which compares it with the training run"


def check_script(
    target: str,
    arguments: Sequence[str],
    module: bool,
    reporter: Reporter,
    max_rows: int | None,
    load_weights: bool,
    *,
    switched_off: list[str] | None = None,
    on_trainer: Callable[[Any], None] = lambda trainer: None,
) -> NoReturn:
    """Fills `reporter.report` and ends the process, which must be in a private view.

    Raises `BadInput` if the script does not reach training. A caller that wrote the script's arguments passes the
    options that it left out as `switched_off`.
    """
    switched_off = [] if switched_off is None else switched_off

    def conclude(check: Callable[[Any], None], subject: Any) -> NoReturn:
        if not inside.is_worker():
            stop_in_child()
        with recording_problem():
            loops.stop()
            reporter.set_options(gpus=reporter.settings.options.gpus or gpus.known_to_torch())
            with HostData().in_place():
                check(subject)
            if names := ", ".join(dict.fromkeys(switched_off)):
                skip(
                    reporter.report,
                    "script",
                    f"these settings need the training machine, so the check ran without them: {names}",
                )
        inside.finish()

    def reporter_with(guard_settings: Settings | None) -> Reporter:
        """Restores the libraries to how they are in a real run."""
        patcher.undo()
        quantized.restore()
        settings = reporter.settings
        if guard_settings is not None:
            settings = with_script_guard(settings, guard_settings)
            apply_to_earlier_findings(reporter.report, settings)
        known = Reporter(settings, reporter.report)
        if "attn_implementation" in switched_off:
            skip_packed_leak(known, "the script's attention kernel")
        return known

    def check_trainer(trainer: Any) -> None:
        on_trainer(trainer)
        guards = [each for each in trainer.callback_handler.callbacks if isinstance(each, TrainGuardCallback)]
        check_into(reporter_with(guards[-1]._settings if guards else None), trainer, max_rows)

    def check_custom_loop(loop: FoundLoop) -> None:
        known = reporter_with(loop.settings)
        if accelerators.resumes:
            known.skip("`accelerator.load_state` is not run in a check", Resume)
        check_loop(known, loop, max_rows)

    def stop_training() -> NoReturn:
        if not inside.is_worker():
            stop_in_child()
        loops.end_at_call()
        inside.refuse(f"trains without a Trainer. {_CUSTOM_LOOP_ADVICE}")

    def on_loaded(*loaded: Any) -> None:
        has_model.append(True)
        quantized.imitate(*loaded)

    patcher, quantized, has_model = Patcher(), QuantizedLayers(), list[bool]()
    forbid_uploads()
    forbid_training(patcher, stop_training)
    scratch = Path(tempfile.mkdtemp(dir=inside.session().shared))
    trainers = IdleTrainers(patcher, scratch, switched_off, lambda trainer: conclude(check_trainer, trainer))
    loops = LoopSearch(patcher, lambda loop: conclude(check_custom_loop, loop), lambda: trainers.built)
    accelerators = IdleAccelerators(patcher, switched_off, loops.note_prepared)
    patch_from_pretrained(patcher, switched_off, trainers.given, weights=load_weights, on_loaded=on_loaded)
    patch_device_moves(patcher)
    refuse_unsloth(switched_off)
    if reasons := missing_for_scripts():  # The script could train, or load its weights.
        raise BadInput("script", "; ".join(reasons), target)
    failure = None
    try:
        with watching_preparation(reporter):
            launch(target, arguments, module=module)
    except BadInput:
        raise
    except (Exception, SystemExit) as error:
        failure = error
    if not inside.is_worker():
        inside.finish()
    loops.end_at_call()
    if unfed := loops.loop_behind(failure):
        loops.stop()
        check_custom_loop(unfed)
        if reporter.report.verdict == "fail":  # The finding names the rows, which the exception does not.
            conclude(lambda loop: None, unfed)
    if failure is not None:
        has_no_trainer = bool(has_model) and not (trainers.built or unfed)
        raise _explained(
            failure, target, reporter, load_weights=load_weights, has_no_trainer=has_no_trainer
        ) from failure
    what = (
        "built a Trainer, but never called its train()"
        if trainers.built
        else f"built no Trainer. {_CUSTOM_LOOP_ADVICE}"
    )
    raise BadInput("script", f"the script never trains: it ran to its end and {what}. {_USE_RUN}", target)


def _explained(
    error: BaseException, target: str, reporter: Reporter, *, load_weights: bool, has_no_trainer: bool
) -> BadInput:
    where = raised_at(error, prefer_user_code=True) or target
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        where = place(error.filename, error.lineno)
    if any(isinstance(each, UnslothNeedsDeviceError) for each in causes(error)):
        return BadInput("script", UnslothNeedsDeviceError.TEXT, where)
    if isinstance(error, SystemExit):
        how = f"status {error.code or 0}" if isinstance(error.code, int | None) else repr(shortened(str(error.code)))
        return BadInput("script", f"the script never trains: it exited with {how}", where)
    message = f"the script crashed before training: {cause(error)}"
    if reporter.has_error("labels-degenerate"):
        return Reported("script", message, where)
    if fact := load_failure(error):
        reporter.emit(fact)
        if reporter.has_error("stale-extension"):
            return Reported("script", message, where)
    if not load_weights and " meta" in str(error).lower():
        message += " (a check loads no weights; if the script needs them, put --load-weights before its name."
        message += f" {_CUSTOM_LOOP_ADVICE})"
    if has_no_trainer:
        message = f"{message.removesuffix('.')}. {_USE_RUN}"
    return BadInput("script", message, where)
