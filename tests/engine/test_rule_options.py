"""The options of `Rule`, on a rule that is defined here."""

from dataclasses import dataclass

import pytest

from trainguard.core.facts.setup import Setup
from trainguard.core.findings import Skipped
from trainguard.core.rule import DONE, Need, Rule
from trainguard.core.settings import Settings
from trainguard.engine.accounting import NO_INPUT
from trainguard.engine.reporter import Reporter


@dataclass
class Results:
    items: tuple


def judge(fact: Results, setup):
    yield from fact.items


def started(setup=None, **options):
    rule = Rule("trainguard.checks.labels.rules.example", "", "warning", **options)
    rule.checks = {Results: judge}
    reporter = Reporter(Settings(rules=(rule,)))
    reporter.set_job(setup or Setup())
    reporter.start_monitoring()
    reporter.report._accounts.examined_batches = True
    return rule, reporter


def status(reporter, ended=True):
    reporter.close(ended=ended)
    report = reporter.report
    groups = {"skipped": report.skipped, "not applicable": report.not_applicable}
    groups["checked"] = [Skipped(rule, "") for rule in report.checked]
    return [(name, entry.reason) for name, entries in groups.items() for entry in entries if entry.rule == "example"]


@pytest.mark.parametrize(
    ("options", "without_fact", "with_fact"),
    [
        ({}, ("skipped", NO_INPUT), ("checked", "")),
        ({"otherwise": "no adapter"}, ("not applicable", "no adapter"), ("checked", "")),
        ({"commands": ("verify",)}, ("not applicable", "it is checked by `trainguard verify`"), ("checked", "")),
        ({"needs": (Need(lambda setup: True, "met"),)}, ("skipped", NO_INPUT), ("checked", "")),
        ({"needs": (Need(lambda setup: False, "unmet"),)}, ("not applicable", "unmet"), ("not applicable", "unmet")),
    ],
)
def test_a_rule_has_one_status(options, without_fact, with_fact):
    assert status(started(**options)[1]) == [without_fact]
    _, reporter = started(**options)
    reporter.emit(Results(()))
    assert status(reporter) == [with_fact]


def test_a_run_that_stops_early_does_not_show_that_a_rule_is_not_applicable():
    assert status(started(otherwise="no adapter")[1], ended=False) == [("skipped", NO_INPUT)]


def test_a_run_that_is_interrupted_later_does():
    _, reporter = started(otherwise="no adapter")
    reporter.report._accounts.completed_a_step = True
    assert status(reporter, ended=False) == [("not applicable", "no adapter")]


def test_a_skip_overrides_the_declared_status():
    _, reporter = started(otherwise="no adapter")
    reporter.skip("the weights are sharded", Results)
    assert status(reporter) == [("skipped", "the weights are sharded")]


@pytest.mark.parametrize(("once", "count"), [(False, 2), (True, 1)])
def test_once_does_not_count_repeats_at_a_location(once, count):
    rule, reporter = started(once=once)
    for location in "aab":
        reporter.emit(Results((rule.warning("Wrong", fix="Fix", location=location),)))
    assert [(each.location, each.count) for each in reporter.report.findings] == [("a", count), ("b", 1)]


def test_a_rule_that_is_done_gets_no_more_facts():
    rule, reporter = started()
    reporter.emit(Results((DONE,)))
    reporter.emit(Results((rule.warning("Wrong", fix="Fix"),)))
    assert reporter.report.findings == []
    assert not reporter.wants(Results)
