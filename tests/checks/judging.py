"""Gives hand-built facts to one rule. Nothing here imports torch."""

from trainguard.core.catalogue import catalogue
from trainguard.core.facts.setup import Setup
from trainguard.core.settings import Settings
from trainguard.engine.reporter import Reporter


def judge(rule, *facts, setup=None):
    """The report after the rule, and no other, has been given these facts in order."""
    reporter = Reporter(Settings(ignore=frozenset(catalogue().keys() - {catalogue()[rule].id})))
    reporter.set_job(setup or Setup())
    for fact in facts:
        reporter.emit(fact)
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
