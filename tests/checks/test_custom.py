import pickle
import threading

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import trainguard
from tests import kit
from trainguard import Finding, rule


@rule("team/no-sevens", severity="error")
def no_sevens(context):
    if (context.batch["input_ids"] == 7).any():
        yield Finding(message=f"a {context.tokenizer.convert_ids_to_tokens(7)}", fix="remove it")


def build(folder, **kwargs):
    return kit.trainer(folder, processing_class=kit.tokenizer(), **kwargs)


def test_a_rule_stops_a_run_a_preflight_and_a_collator(tmp_path):
    finding = kit.stopped(build(tmp_path), rules=[no_sevens])
    assert (finding.rule, finding.message, finding.split, len(finding.rows)) == ("team/no-sevens", "a w7", "train", 4)
    assert trainguard.check(build(tmp_path), rules=[no_sevens]).verdict == "fail"
    collator = trainguard.GuardedCollator(kit.collate, tokenizer=kit.tokenizer(), rules=[no_sevens])
    with pytest.raises(trainguard.TrainGuardError, match="team/no-sevens"):
        pickle.loads(pickle.dumps(collator))(kit.rows())


def test_a_preflight_runs_a_rule_on_a_batch_that_does_not_pickle(tmp_path):
    built = build(tmp_path, collator=lambda rows: {**kit.collate(rows), "extra": threading.Lock()})
    assert "team/no-sevens" in {finding.rule for finding in trainguard.check(built, rules=[no_sevens]).findings}


@pytest.mark.parametrize(
    ("on", "expected"),
    [
        ("start", [(None, None)]),
        ("step", [(1, "train"), (2, "train")]),
        ("batch", [(1, "train"), (1, "train"), (2, "train"), (2, "train"), (2, "eval")]),
    ],
)
def test_when_a_rule_runs(tmp_path, on, expected):
    seen = []

    @rule("team/listens", on=on)
    def listens(context):
        assert context.args.max_steps == 2
        seen.append((context.step, context.split))

    args = {"max_steps": 2, "gradient_accumulation_steps": 2, "eval_strategy": "epoch"}
    kit.train(build(tmp_path, args=args, eval_dataset=kit.rows(4, seed=3)), rules=[listens])
    assert seen == expected


def test_settings_apply_and_a_crash_is_contained(tmp_path, monkeypatch):
    assert kit.train(build(tmp_path), rules=[no_sevens], ignore=["team"]).findings == []
    assert kit.train(build(tmp_path), rules=[no_sevens], severity={"team/no-sevens": "note"}).verdict == "pass"
    monkeypatch.delenv("TRAINGUARD_RERAISE")
    report = kit.train(build(tmp_path), rules=[rule("team/broken")(lambda context: 1 / 0)])
    reason = next(entry.reason for entry in report.skipped if entry.rule == "team/broken")
    assert reason.startswith("the custom rule raised ZeroDivisionError: division by zero at test_custom.py:")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: rule("no-slash"), "slash"),
        (lambda: rule("a/b", on="epoch"), "start, batch, step"),
        (lambda: trainguard.TrainGuardCallback(rules=[len]), "@trainguard.rule"),
        (lambda: trainguard.TrainGuardCallback(rules=[no_sevens], ignore=["team/no-seven"]), "'team/no-sevens'"),
    ],
)
def test_mistakes(call, words):
    with pytest.raises(ValueError, match=words):
        call()


def test_counts_reach_tensorboard_and_not_the_log_history(tmp_path):
    built = build(tmp_path, args={"report_to": "tensorboard"})
    kit.stopped(built, rules=[rule("team/third", severity="error")(lambda context: ["no"] * (context.step == 3))])
    (events,) = tmp_path.rglob("events.out.*")
    scalars = EventAccumulator(str(events)).Reload().Scalars("train/trainguard/errors")
    assert [scalar.value for scalar in scalars] == [0, 0, 1]
    assert "trainguard" not in str(built.state.log_history)
