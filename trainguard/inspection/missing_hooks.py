"""Marks the rules whose library hooks are missing as skipped, which makes the report incomplete."""

from collections.abc import Iterable
from typing import Any

from trainguard.compat import hook_lookup, trl_rollouts
from trainguard.compat.hook_points import HookPoint, Use
from trainguard.core.catalogue import catalogue
from trainguard.core.findings import Skipped
from trainguard.engine.errors import InternalError
from trainguard.engine.reporter import Reporter
from trainguard.inspection.setup import TrainingObjects


class HookCheck:
    """Call `report` when a run begins, and again when it ends, since it may import more modules and patch more."""

    def __init__(self, reporter: Reporter, objects: TrainingObjects, *, several_ranks: bool) -> None:
        self._reporter, self._trainer = reporter, objects.trainer
        self._failed_before = hook_lookup.failed_patches.copy()
        kinds = {*type(objects.trainer).__mro__, *map(type, objects.model.modules())}
        packages = {kind.__module__.partition(".")[0] for kind in kinds}
        holds = {
            "trainer": objects.trainer is not None,
            "loop": objects.trainer is None,
            "check": not reporter.live,
            "ranks": several_ranks,
            "trl": "trl" in packages,
            "peft": "peft" in packages,
            "deepspeed": objects.accelerator.distributed_type == "DEEPSPEED",
        }
        self._conditions = {name for name, is_true in holds.items() if is_true}

    def report(self) -> None:
        points = hook_lookup.missing(self._conditions, self._trainer)
        names = {point.name for point in points}
        failed = hook_lookup.failed_patches - self._failed_before
        report_missing(self._reporter, [*points, *(point for point in failed if point.name not in names)])


def report_missing(reporter: Reporter, points: Iterable[HookPoint]) -> None:
    """The rules still run. A missing name that is only read may give a wrong fact, so its rules cannot stop a run."""
    for point in points:
        rules = _rule_ids(reporter, point)
        reporter.add(InternalError(rule, hook_lookup.reason(point)) for rule in rules)
        if point.use is not Use.PATCHED:
            reporter.rules.unproven.update(rules)


def logged(reporter: Reporter, trainer: Any, name: str) -> float | None:
    """The latest value of a key that a TRL trainer should have logged by now. Without it, its rules are skipped."""
    value = trl_rollouts.latest_metric(trainer, name)
    if value is None and (point := hook_lookup.declared(trainer, name)) is not None:
        if trl_rollouts.must_log(trainer, name):
            report_missing(reporter, [point])
        else:
            reporter.add(Skipped(rule, f"this trainer does not log {name!r}") for rule in _rule_ids(reporter, point))
    return value


def _rule_ids(reporter: Reporter, point: HookPoint) -> list[str]:
    """The ids of the rules that need it and are not ignored."""
    ids = [[rule.id for rule in catalogue().values() if rule.family == name] or [name] for name in point.rules]
    return [rule for group in ids for rule in group if rule not in reporter.settings.ignore]
