"""Each rule ends as checked, not applicable or skipped. One of which nothing is known is skipped."""

from dataclasses import replace

from trainguard.core.catalogue import catalogue
from trainguard.core.findings import Report, Skipped, set_ended
from trainguard.core.settings import Settings

UNREACHED = "the job did not get as far as anything that it judges"
NO_BATCH = "no batch could be examined"
_NO_TENSORS = "none held tensors; the training step may tokenize or generate by itself"
_BEFORE_TRAINING = ("config", "data")
_AFTER_SAVING = "saved"


def settle(report: Report, settings: Settings, *, live: bool) -> None:
    """A loop or a preflight is over."""
    reopen(report)
    accounts, own = report._accounts, [rule.id for rule in settings.rules]
    for rule in catalogue().values():
        if live and rule.family in _BEFORE_TRAINING:
            accounts.inapplicable[rule.id] = "it is judged before training, by `trainguard check`"
        elif rule.family == _AFTER_SAVING:
            accounts.inapplicable[rule.id] = "it is judged by `trainguard verify`"
    accounts.inapplicable |= dict.fromkeys(settings.ignore.intersection([*catalogue(), *own]), "it is ignored")
    known = {*report.checked, *accounts.failed, *(entry.rule for entry in report.skipped)}
    known |= accounts.inapplicable.keys() - accounts.unknown.keys()
    rest = [name for name in (*catalogue(), *own) if name not in known]
    accounts.settled = [Skipped(name, accounts.unknown.get(name, UNREACHED)) for name in rest]
    if report.verdict == "pass" and not accounts.examined_batches:
        set_ended(
            report, False, f"{NO_BATCH}, as {_NO_TENSORS if report.coverage.batches else 'none reached the guard'}"
        )
        accounts.settled.append(Skipped("batch", NO_BATCH))
    report.skipped += accounts.settled


def so_far(report: Report, settings: Settings) -> Report:
    """A live run's report as it would be if the run were killed now."""
    accounts = replace(report._accounts, inapplicable=dict(report._accounts.inapplicable))
    settle(copy := replace(report, skipped=list(report.skipped), _accounts=accounts), settings, live=True)
    return copy


def settle_verification(report: Report, settings: Settings) -> None:
    """`verify` is over, whether or not it could load the folder."""
    accounts = report._accounts
    for rule in catalogue().values():
        if rule.id in settings.ignore:
            accounts.inapplicable[rule.id] = "it is ignored"
        elif rule.family != _AFTER_SAVING:
            accounts.inapplicable[rule.id] = "it is about a training job, and not about a saved model"
    accounts.inapplicable |= {rule.id: "it is about a training job" for rule in settings.rules}
    known = {*report.checked, *accounts.inapplicable, *(entry.rule for entry in report.skipped)}
    report.skipped += [Skipped(name, "the folder could not be examined") for name in catalogue() if name not in known]


def reopen(report: Report) -> None:
    """Another loop begins, which may get further."""
    settled, report._accounts.settled = set(report._accounts.settled), []
    report.skipped[:] = [entry for entry in report.skipped if entry not in settled]
