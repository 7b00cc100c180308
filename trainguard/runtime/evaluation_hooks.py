"""Connects a `Guard` to a Trainer's evaluation and prediction, during training or on their own."""

from contextlib import closing
from functools import partial
from typing import Any

from trainguard.batches.collate import CollatedBatch
from trainguard.batches.loader_tap import LoaderTap
from trainguard.checks.monitor import Evaluation
from trainguard.compat.ownership import is_user_defined
from trainguard.compat.patcher import Patcher
from trainguard.compat.transformers_ import trainer_patches
from trainguard.distributed.group import calling_code
from trainguard.runtime.guard import Guard, Method
from trainguard.runtime.trainer_session import TrainerSession


class EvaluationHooks:
    def __init__(self, session: TrainerSession) -> None:
        self._session = session
        trainer_patches.wrap_evaluation_loop(session.permanent_patcher, session.trainer(), self._evaluation_loop)

    def watch_direct_steps(self) -> None:
        """Until the run ends: a custom evaluation may call `prediction_step` outside `evaluation_loop`."""
        trainer_patches.wrap_prediction_step(self._session.run_patcher, self._session.trainer(), self._direct_step)

    def _direct_step(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        """It may run on this rank only, so there is no vote."""
        if (guard := self._session.guard) is None or guard.in_step:
            return original(*args, **kwargs)

        def check(inputs: Any) -> None:
            guard.check_batches([LoaderTap(None).claim(inputs)], vote=False)

        with guard.reporter.at(guard.run.trainer.state.global_step or None, "eval"), guard.suspend_step():
            return guard.run_step(check, original, *args, **kwargs)

    def _evaluation_loop(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        session, trainer = self._session, self._session.trainer()
        standalone, caller = session.guard is None, calling_code()
        if standalone:
            session.note_loaded_weights()
        if (guard := session.start(trainer.model, caller) if standalone else session.guard) is None or guard.in_step:
            return original(*args, **kwargs)
        is_stock = not is_user_defined(original)
        # A custom loop may take different batches on each rank, and any code may call the stock loop on a single rank.
        on_all_ranks = guard.sync.ranks.size == 1 or (is_stock and guard.sync.ranks.all_arrive(caller))
        loader = args[0] if args else kwargs.get("dataloader")
        description = args[1] if len(args) > 1 else kwargs.get("description")
        step = None if standalone else trainer.state.global_step or None
        name = args[4] if len(args) > 4 else kwargs.get("metric_key_prefix", "eval")
        evaluation = Evaluation(str(name), description == "Prediction", on_all_ranks)
        if standalone:
            guard.monitors.attach_for_evaluation(guard.run)
        batches, ended = _BatchChecks(guard, is_stock=is_stock, vote=on_all_ranks), False
        try:
            with (
                guard.reporter.at(step, "test" if evaluation.predicts else "eval"),
                closing(LoaderTap(loader, batches.check_when_built)) as tap,
            ):
                try:
                    with guard.suspend_step(), Patcher() as patcher:
                        around = partial(_prediction_step, guard, evaluation, partial(batches.check_before_step, tap))
                        trainer_patches.wrap_prediction_step(patcher, trainer, around)
                        guard.monitors.begin_evaluation(evaluation)
                        output = original(*args, **kwargs)
                    evaluation.metrics = getattr(output, "metrics", None) or {}
                    guard.monitors.end_evaluation(evaluation)
                    if on_all_ranks:
                        guard.sync.sync_and_raise(final=standalone)
                    else:
                        guard.sync.share()
                    ended = True
                except Exception as error:
                    session.explain_exception(error, tap, ends_run=standalone)
                    raise
        finally:
            guard.monitors.end_evaluation(evaluation, completed=False)
            if standalone:
                session.finish(ended=ended)
        return output


def _prediction_step(
    guard: Guard, evaluation: Evaluation, check: Method, step: Method, /, model: Any, *args: Any, **kwargs: Any
) -> Any:
    is_nested, evaluation.model = guard.in_step, model
    result = guard.run_step(check, step, model, *args, **kwargs)
    if not is_nested and guard.monitors.evaluation is evaluation and isinstance(result, tuple) and result:
        guard.monitors.send("evaluation_loss", result[0])
    return result


class _BatchChecks:
    """Checks the batches of one call of `evaluation_loop`."""

    def __init__(self, guard: Guard, *, is_stock: bool, vote: bool) -> None:
        self._guard, self._is_stock, self._vote = guard, is_stock, vote
        coverage = guard.reporter.report.coverage
        self._counts_at_start = coverage.batches, coverage.rows, coverage.tokens
        self._has_stepped = False

    def check_before_step(self, tap: LoaderTap, inputs: Any) -> None:
        if not self._has_stepped:  # The batches that were checked when built arrive here too, and must count once.
            self._has_stepped, coverage = True, self._guard.reporter.report.coverage
            coverage.batches, coverage.rows, coverage.tokens = self._counts_at_start
        self._guard.check_batches([tap.claim(inputs, in_order=self._is_stock)], vote=self._vote)

    def check_when_built(self, collated: CollatedBatch) -> bool:
        """For a custom loop that never calls `prediction_step`. Returns whether the batch was checked."""
        guard = self._guard
        if self._is_stock or self._has_stepped or collated.error is not None:
            return False
        with guard.reporter.catch_internal("batch"):
            guard.checker.check(collated, will_pass=False)
        if guard.reporter.pending.fatal:
            guard.sync.raise_without_sync()
        return True
