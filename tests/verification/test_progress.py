"""What `verify` prints while it examines a model."""

from trainguard.verification.examination import budget


def test_a_count_that_starts_again_is_not_shown(monkeypatch, capsys):
    monkeypatch.setattr(budget, "_QUIET_SECONDS", -1)
    time = budget.Budget(is_slow=False)
    for stage, counts in (("first", (14, 16, 13)), ("second", (2,))):
        time.begin(stage, 0.5)
        for done in counts:
            time.progress(done, 16, "rows")
    shown = [line.removeprefix("trainguard: ").partition(" (")[0] for line in capsys.readouterr().err.splitlines()]
    assert shown == ["first", "first, 14 of 16 rows done", "still first", "second", "second, 2 of 16 rows done"]
