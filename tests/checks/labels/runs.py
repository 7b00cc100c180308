"""Assertions on real runs, shared by the tests of the label rules. `make` builds a new Trainer."""

import trainguard
from tests import kit


def fires(rule, make, step=1):
    """It is the only warning or error of a check, and a live run reports it before that step's update."""
    assert kit.loud(trainguard.check(make())) == [rule]
    built = make()
    finding = kit.stopped(built, severity={rule: "error"})
    assert (finding.rule, finding.step, built.state.global_step) == (rule, step, step - 1)
    return finding


def passes(rule, make):
    """The rule is checked and nothing warns, in a check and in a live run, which the guard does not change."""
    kit.quiet(trainguard.check(make()), rule)
    kit.quiet(kit.assert_unchanged(make), rule)


def is_not_applicable(rule, make, reason):
    """The same for a job that gives the rule nothing to check."""
    for report in (trainguard.check(make()), kit.assert_unchanged(make)):
        assert kit.loud(report) == []
        assert reason in {entry.rule: entry.reason for entry in report.not_applicable}[rule]


def only_the_faulty_run_is_reported(rule, faulty, healthy):
    """Two live runs with no other rule."""
    assert kit.loud(kit.train(faulty, select=[rule], on_error="warn")) == [rule]
    kit.quiet(kit.train(healthy, select=[rule]), rule)
