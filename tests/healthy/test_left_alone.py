"""Correct but unusual training code is neither changed, stopped nor warned of."""

import pytest
from accelerate.state import AcceleratorState, GradientState

import trainguard
from tests import kit
from tests.healthy import callbacks, data, loops, losses, models, optimizers, steps

TRAINERS = [case for module in (callbacks, data, losses, models, optimizers, steps) for case in module.CASES]


def fresh(folder):
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    folder.mkdir()
    return folder


@pytest.mark.parametrize("case", TRAINERS, ids=lambda case: case.__name__)
def test_a_trainer(tmp_path, case):
    def outcome(built):
        return kit.outcome(built), getattr(built, "observed", tuple)()

    plain = case(fresh(tmp_path / "plain"))
    plain.train()
    expected = outcome(plain)
    guarded = case(fresh(tmp_path / "guarded"))
    report = kit.train(guarded)
    assert outcome(guarded) == expected
    assert kit.loud(report) == [], report.findings
    assert (report.verdict, report.coverage.batches > 0) == ("pass", True)


@pytest.mark.parametrize("case", loops.CASES, ids=lambda case: case.__name__)
def test_a_loop(tmp_path, case):
    guards = []

    def make_watch(*prepared):
        guards.append(trainguard.LoopGuard(*prepared))
        return guards[-1].watch

    expected = case(fresh(tmp_path / "plain"), lambda *prepared: iter)
    assert case(fresh(tmp_path / "guarded"), make_watch) == expected
    fresh(tmp_path / "after")
    for guard in guards:
        assert kit.loud(guard.report) == [], guard.report.findings
        assert guard.report.coverage.batches > 0
