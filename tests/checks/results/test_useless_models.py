"""Each useless model is named by the run or by `verify`, and its corrected twin draws no warning."""

import pytest

pytest.importorskip("trl")

from sweeps.cases.outcome import attempt
from sweeps.cases.run import Run
from tests.checks.results.useless import CASES

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("name", CASES)]


def outcome_of(name, folder, *, bad):
    outcome = attempt(lambda run: CASES[name][0](run, bad), Run(0, guarded=True), folder)
    assert outcome.crash is None
    return outcome


def test_the_fault_is_named(name, tmp_path):
    assert set(outcome_of(name, tmp_path, bad=True).fired()) & set(CASES[name][1])


def test_the_twin_is_quiet(name, tmp_path):
    assert outcome_of(name, tmp_path, bad=False).alarms() == []
