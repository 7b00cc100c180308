"""Correct recipes raise no alarm, live or in preflight, and train to the same weights under the guard."""

import pytest

import trainguard
from tests import kit
from tests.recipes import checkpoints, tiny
from trainguard.engine.accounting import NO_INPUT

RECIPES = [
    *(pytest.param(build, id=name) for name, build in tiny.RECIPES.items()),
    *(pytest.param(build, id=name, marks=pytest.mark.hub) for name, build in checkpoints.RECIPES.items()),
]


@pytest.mark.parametrize("build", RECIPES)
def test_a_healthy_recipe_passes_unchanged(tmp_path, build):
    live = kit.assert_unchanged(lambda: build(tmp_path))
    report = trainguard.check(build(tmp_path))
    assert kit.loud(report) == [], report.findings
    assert report.verdict == "pass"
    for each in (live, report):
        assert [entry.rule for entry in each.skipped if entry.reason == NO_INPUT] == []
