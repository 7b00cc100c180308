"""Each rule ends as checked, not applicable or skipped. A rule with no other status is skipped."""

from collections.abc import Collection
from dataclasses import replace

from trainguard.core.catalogue import catalogue
from trainguard.core.findings import LiveOnly, NotApplicable, Report, Skipped, Unknown, set_ended, skip
from trainguard.core.rule import Command
from trainguard.core.settings import Settings
from trainguard.engine.errors import InternalError

NO_INPUT = "the check or run ended before there was any input to check"
NO_BATCH = "no batch could be examined"
_NO_TENSORS = "none held tensors; the training step may tokenize or generate by itself"


def add_status(report: Report, entry: Skipped) -> bool:
    """Record why a rule judged nothing. Returns whether that adds an entry to `report.skipped`."""
    accounts = report._accounts
    if isinstance(entry, NotApplicable):
        (accounts.unknown if isinstance(entry, Unknown) else accounts.inapplicable).setdefault(entry.rule, entry.reason)
        return False
    if isinstance(entry, LiveOnly):
        accounts.live_only.add(Skipped(entry.rule, entry.reason))
    if isinstance(entry, InternalError):
        accounts.failed.update(rule.id for rule in catalogue().values() if entry.rule in (rule.family, "all"))
    return skip(report, entry.rule, entry.reason, incomplete=isinstance(entry, InternalError))


def settle(report: Report, settings: Settings, *, live: bool) -> None:
    """A loop or a preflight is over."""
    reopen(report)
    accounts = report._accounts
    if accounts.monitored and accounts.examined_batches and (report._unfinished is None or accounts.completed_a_step):
        reasons = {name: rule.otherwise for name, rule in settings.all_rules.items() if rule.otherwise}
        accounts.inapplicable = reasons | accounts.inapplicable
    elif accounts.no_input:  # These reasons describe batches, and none was built.
        for name, rule in settings.all_rules.items():
            if rule.otherwise and accounts.inapplicable.get(name) == rule.otherwise:
                del accounts.inapplicable[name]
    _exclude(report, settings, "run" if live else "check")
    known = {*report.checked, *accounts.failed, *(entry.rule for entry in report.skipped)}
    known |= accounts.inapplicable.keys() - accounts.unknown.keys()
    rest = [name for name in settings.all_rules if name not in known]
    no_input = NO_INPUT if live else _why_no_input(report)
    accounts.settled = [Skipped(name, accounts.unknown.get(name, no_input)) for name in rest]
    if report.verdict == "pass" and not accounts.examined_batches:
        set_ended(
            report, False, f"{NO_BATCH}, as {_NO_TENSORS if report.coverage.batches else 'none reached the guard'}"
        )
        accounts.settled.append(Skipped("batch", NO_BATCH))
    report.skipped += accounts.settled
    _require_a_selected_rule(report, settings)


def _why_no_input(report: Report) -> str:
    """In a check, an error about the training rows may have left nothing to examine."""
    if report._accounts.no_input:
        return report._accounts.no_input
    errors = [each.rule for each in report.findings if each.severity == "error" and each.split == "train"]
    if errors and not report.coverage.batches:
        return f"no batch was built; fix {' and '.join(dict.fromkeys(errors))} first"
    return NO_INPUT


def so_far(report: Report, settings: Settings) -> Report:
    """A live run's report as it would be if the run were killed now."""
    accounts = replace(report._accounts, inapplicable=dict(report._accounts.inapplicable))
    settle(copy := replace(report, skipped=list(report.skipped), _accounts=accounts), settings, live=True)
    return copy


def settle_verification(report: Report, settings: Settings) -> None:
    """`verify` is over, whether or not it could load the folder."""
    _exclude(report, settings, "verify")
    known = {*report.checked, *report._accounts.inapplicable, *(entry.rule for entry in report.skipped)}
    report.skipped += [Skipped(name, "the folder could not be examined") for name in catalogue() if name not in known]
    _require_a_selected_rule(report, settings)


def settle_inference(report: Report, settings: Settings) -> None:
    """A watched model has been called, and may be called again."""
    reopen(report)
    _exclude(report, settings, "inference")
    accounts, checked = report._accounts, report.checked
    accounts.settled = [Skipped(name, reason) for name, reason in accounts.unknown.items() if name not in checked]
    report.skipped += accounts.settled
    set_ended(report)
    _require_a_selected_rule(report, settings)


def reopen(report: Report) -> None:
    """Another loop begins, which may get further."""
    settled, report._accounts.settled = set(report._accounts.settled), []
    report.skipped[:] = [entry for entry in report.skipped if entry not in settled]


def _require_a_selected_rule(report: Report, settings: Settings) -> None:
    """If none of the selected rules has run, nothing was checked, and that is not a pass."""
    if not settings.unselected or report.verdict != "pass":
        return
    selected = settings.all_rules.keys() - settings.ignore
    if selected.isdisjoint({*report._accounts.judged, *report.checked}):
        entries = [entry for entry in (*report.skipped, *report.not_applicable) if entry.rule in selected]
        why = (
            f"{entries[0].rule}: {entries[0].reason}" if entries else "each is ignored, or not defined in this program"
        )
        set_ended(report, False, f"no selected rule could run ({why})")


def _exclude(report: Report, settings: Settings, command: Command) -> None:
    """Rules that are ignored, or that belong to another command, are not applicable."""
    reasons = report._accounts.inapplicable
    for rule in settings.all_rules.values():
        if rule.id in settings.ignore:
            reasons[rule.id] = "it is not selected" if rule.id in settings.unselected else "it is ignored"
        elif command not in rule.commands:
            reasons[rule.id] = _elsewhere(rule.commands, command)


def _elsewhere(commands: Collection[Command], here: Command) -> str:
    if "run" in commands:
        return f"it checks a training job, not {'inference' if here == 'inference' else 'a saved model'}"
    if "inference" in commands:
        return "it checks a script that uses the trained model"
    return f"it is checked by `trainguard {min(commands)}`"
