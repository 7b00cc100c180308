"""Gives hand-built facts to one rule. Nothing here imports torch."""

from trainguard.core.catalogue import catalogue
from trainguard.core.facts.setup import Setup
from trainguard.core.settings import Settings
from trainguard.engine.reporter import Reporter


def judge(rule, *facts, setup=None):
    """The report of a job that gave these facts in order and ended normally. It covers only this rule."""
    reporter = Reporter(Settings(ignore=frozenset(catalogue().keys() - {catalogue()[rule].id})))
    reporter.set_job(setup or Setup())
    reporter.start_monitoring()
    for fact in facts:
        reporter.emit(fact)
    accounts = reporter.report._accounts
    accounts.examined_batches = True
    reporter.close(ended=True)
    accounts.inapplicable = {name: reason for name, reason in accounts.inapplicable.items() if name == rule}
    return reporter.report


def found(rule, *facts, setup=None):
    """The one finding that the rule makes."""
    (finding,) = judge(rule, *facts, setup=setup).findings
    return finding


def assert_quiet(rule, *facts, setup=None):
    """The rule judged the facts, and found nothing."""
    report = judge(rule, *facts, setup=setup)
    assert report.findings == []
    assert rule in report.checked, (report.skipped, report.not_applicable)
