"""The counts come from the real pass, for each kind of head and loss."""

import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from tests import kit
from tests.checks.results import runs
from tests.checks.results.runs import BASELINE, latest
from trainguard import LoopGuard
from trainguard.checks.results.monitors import window

slow = pytest.mark.slow


def first_by_default(names, *marks):
    return [pytest.param(name, marks=slow if place else marks) for place, name in enumerate(names)]


@pytest.mark.parametrize("task", first_by_default(runs.TASKS, pytest.mark.quick))
def test_a_model_that_learns_is_quiet_and_shows_its_gain(tmp_path, task):
    kit.quiet(report := kit.train(runs.trainer(tmp_path, task)), BASELINE)
    for split in ("train", "eval"):
        assert latest(report, split).score.task == task
        assert latest(report, split).score.gain > 0.4
    assert latest(report).score.rows == 384


@pytest.mark.parametrize("task", first_by_default(list(runs.TASKS)[:4], pytest.mark.quick))
def test_shuffled_targets_are_named(tmp_path, task):
    assert kit.loud(kit.train(runs.trainer(tmp_path, task, change=runs.shuffled))) == [BASELINE]


@pytest.mark.parametrize("task", ["multi-label", "regression", "spans"])
def test_each_head_is_recognised_in_the_first_step(tmp_path, task):
    report = kit.train(runs.trainer(tmp_path, task, args={"max_steps": 1, "eval_steps": 1}))
    assert [(each.score.task, each.score.rows) for each in runs.counted(report)] == [(task, 384), (task, 24)]


def test_the_counts_are_those_of_the_predictions(tmp_path):
    built = runs.trainer(tmp_path, "tagging", args={"max_steps": 3, "eval_steps": 3})
    report = kit.train(built)
    output = built.predict(built.eval_dataset)
    known = output.label_ids != -100
    pairs = 3 * output.label_ids[known] + output.predictions.argmax(-1)[known]
    assert np.ravel(latest(report).counts.confusion).tolist() == np.bincount(pairs, minlength=9).tolist()
    assert list(report._data.results.splits) == ["eval", "train"]


@slow
@pytest.mark.parametrize("task", runs.TASKS)
def test_counting_changes_nothing(tmp_path, task):
    kit.assert_unchanged(lambda: runs.trainer(tmp_path, task, args={"gradient_accumulation_steps": 3, "bf16": True}))


def focal(outputs, labels):
    logs = outputs.logits.log_softmax(-1).gather(1, labels[:, None])
    return -((1 - logs.exp()) ** 2 * logs).mean()


def contrastive(outputs, labels):
    rows = F.normalize(outputs.hidden_states[-1][:, 0])
    same = (labels[:, None] == labels).float()
    return -((rows @ rows.T).log_softmax(1) * same / same.sum(1, keepdim=True)).sum(1).mean()


COUNTED = {
    "focal": focal,
    "weighted": lambda out, labels: F.cross_entropy(out.logits, labels, torch.tensor([1.0, 2.0, 4.0])),
    "smoothed": lambda out, labels: F.cross_entropy(out.logits, labels, label_smoothing=0.3),
    "hinge": lambda out, labels: F.multi_margin_loss(out.logits, labels),
    "one against all": lambda out, labels: F.binary_cross_entropy_with_logits(out.logits, F.one_hot(labels, 3).float()),
}
NOT_COUNTED = {
    "remapped": lambda out, labels: F.cross_entropy(out.logits, (labels + 1) % 3),
    "other outputs": lambda out, labels: F.cross_entropy(out.hidden_states[-1][:, 0, :3], labels),
    "contrastive": contrastive,
}


@pytest.mark.parametrize("name", first_by_default(COUNTED))
def test_a_custom_loss_is_counted(tmp_path, name):
    kit.quiet(report := kit.train(runs.trainer(tmp_path, cls=runs.with_loss(COUNTED[name]))), BASELINE)
    assert latest(report).score.value > 0.9


@pytest.mark.parametrize("name", first_by_default(NOT_COUNTED))
def test_a_loss_that_does_not_train_the_logits_on_the_labels_is_not(tmp_path, name):
    report = kit.train(runs.trainer(tmp_path, cls=runs.with_loss(NOT_COUNTED[name])))
    assert BASELINE not in kit.loud(report) and runs.counted(report) == []
    assert BASELINE in [entry.rule for entry in report.not_applicable]
    assert latest(report).loss is not None


@slow
@pytest.mark.parametrize("scale", [lambda y: y / 100, lambda y: (y - 200) / 100, torch.log])
def test_targets_that_the_loss_rescales_are_not_counted(tmp_path, scale):
    custom = runs.with_loss(lambda out, labels: F.mse_loss(out.logits[:, 0], scale(labels)))

    def prices(rows):
        return [row | {"labels": 100 + 100 * row["labels"]} for row in rows]

    report = kit.train(runs.trainer(tmp_path, "regression", change=prices, cls=custom, args={"learning_rate": 3e-2}))
    assert BASELINE not in kit.loud(report) and runs.counted(report) == []


@slow
@pytest.mark.parametrize(
    ("loss", "task"),
    [(F.binary_cross_entropy_with_logits, "classification"), (F.mse_loss, "regression")],
)
def test_one_output_for_zeros_and_ones(tmp_path, loss, task):
    def flags(rows):
        return [row | {"labels": float(row["labels"] > 0)} for row in rows]

    custom = runs.with_loss(lambda out, labels: loss(out.logits[:, 0], labels))
    kit.quiet(report := kit.train(runs.trainer(tmp_path, "regression", change=flags, cls=custom)), BASELINE)
    assert latest(report).score.task == task and latest(report).score.value > 0.8


@slow
@pytest.mark.parametrize("task", ["classification", "language modeling"])
def test_label_smoothing_of_the_trainer(tmp_path, task):
    kit.quiet(report := kit.train(runs.trainer(tmp_path, task, args={"label_smoothing_factor": 0.1})), BASELINE)
    assert latest(report).score.task == task and latest(report).score.gain > 0.4


@slow
def test_a_tag_that_the_loss_ignores_is_left_out(tmp_path):
    custom = runs.with_loss(
        lambda out, labels: F.cross_entropy(out.logits.transpose(1, 2), labels.clamp(0), ignore_index=0)
    )
    report = kit.train(runs.trainer(tmp_path, "tagging", cls=custom))
    assert latest(report).counts.targets[0] == 0 and latest(report).score.gain > 0.9


@pytest.mark.parametrize("accumulation", [pytest.param(1, marks=slow), 2])
def test_a_language_models_loss_is_per_token(tmp_path, accumulation):
    args = {"max_steps": 2, "learning_rate": 1e-5, "eval_steps": 2, "gradient_accumulation_steps": accumulation}
    report = kit.train(runs.trainer(tmp_path, "language modeling", args=args))
    losses = [latest(report, "train").score.value, latest(report).score.value, report._data.results.first_loss]
    share = 7 / 8 if kit.IS_TRANSFORMERS_4 else 1  # Its Trainer divides by the number of labels before the shift.
    assert losses == pytest.approx([share * np.log(kit.VOCAB)] * 3, abs=0.1)
    assert latest(report).counts.tokens == 384 * 7 and 2.5 < latest(report).score.constant < np.log(22)


@slow
@pytest.mark.parametrize("kind", ["masked", "encoder-decoder", "custom module"])
def test_other_language_models(tmp_path, kind):
    net, collator = {
        "masked": (runs.bert(hf.AutoModelForMaskedLM), hf.DataCollatorForLanguageModeling(kit.tokenizer())),
        "encoder-decoder": (lambda: kit.model("t5", hf.AutoModelForSeq2SeqLM), kit.collate),
        "custom module": (kit.PlainLM, kit.collate),
    }[kind]
    args = {"gradient_accumulation_steps": 2}
    report = kit.train(runs.trainer(tmp_path, "language modeling", net=net(), collator=collator, args=args))
    assert BASELINE not in kit.loud(report)
    assert latest(report, "train").score.value == pytest.approx(latest(report).loss, abs=0.5)


@slow
def test_supervised_fine_tuning_is_counted_and_preferences_are_not(tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    from tests.checks.rewards import runs as rewarded

    rows = datasets.Dataset.from_list(runs.counting(64, 0))
    args = kit.arguments(
        tmp_path, trl.SFTConfig, max_steps=32, learning_rate=1e-2, eval_strategy="steps", eval_steps=16
    )
    built = trl.SFTTrainer(kit.model(), args, train_dataset=rows, eval_dataset=rows, processing_class=kit.tokenizer())
    kit.quiet(report := kit.train(built), BASELINE)
    assert latest(report).score.value == pytest.approx(latest(report).loss)
    assert runs.counted(kit.train(rewarded.dpo(tmp_path / "dpo", max_steps=18))) == []


@slow
def test_a_subclass_of_the_supervised_trainer_is_counted(tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")

    class Doubled(trl.SFTTrainer):
        def compute_loss(self, *args, **kwargs):
            return 2 * super().compute_loss(*args, **kwargs)

    rows = datasets.Dataset.from_list(runs.counting(64, 0))
    args = kit.arguments(tmp_path, trl.SFTConfig, max_steps=2, learning_rate=1e-5)
    report = kit.train(Doubled(kit.model(), args, train_dataset=rows, processing_class=kit.tokenizer()))
    assert latest(report, "train").score.value == pytest.approx(np.log(kit.VOCAB), abs=0.1)


class Bag(nn.Module):
    def __init__(self, outputs=3):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.head = nn.EmbeddingBag(kit.VOCAB, 8, padding_idx=kit.PAD), nn.Linear(8, outputs)

    def forward(self, ids):
        return self.head(self.words(ids))


def as_tuple(rows):
    return kit.padded(rows)["input_ids"], torch.tensor([row["labels"] for row in rows])


def tuple_step(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


@pytest.mark.parametrize("evaluates", [False, True])
@pytest.mark.parametrize(("change", "found"), [(list, []), (runs.shuffled, [BASELINE])])
def test_a_plain_loop_over_tuples(change, found, evaluates):
    sets = [change(kit.topics(384, seed=1))] if evaluates else []
    report = runs.loop(Bag(), change(kit.topics(1152)), sets, step=tuple_step, collator=as_tuple, epochs=1)
    assert kit.loud(report) == found and BASELINE in report.checked
    assert [each.step for each in report._data.results.splits.get("eval", [])] == [48] * evaluates


def test_a_loops_report_has_the_result_before_the_guard_is_closed():
    model = Bag()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    guard = LoopGuard(None, model, optimizer)
    for batch in guard.watch(DataLoader(runs.shuffled(kit.topics(1152)), 24, collate_fn=as_tuple)):
        tuple_step(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert kit.loud(guard.report) == []
    assert kit.loud(guard.report) == [BASELINE]
    guard.close()
    assert [each.count for each in guard.report.findings] == [1]


def test_a_loops_two_sets_are_kept_apart():
    sets = [kit.topics(96, seed=1), kit.topics(96, seed=2)]
    report = runs.loop(Bag(), kit.topics(96), sets, step=tuple_step, collator=as_tuple)
    assert {name: len(known) for name, known in report._data.results.splits.items() if name != "train"} == {
        "eval": 2,
        "eval_2": 2,
    }


@slow
@pytest.mark.parametrize("task", runs.TASKS)
def test_a_loop_with_the_models_own_loss(task):
    model, rows = runs.TASKS[task]
    collator = kit.collate if task == "language modeling" else runs.collate
    kit.quiet(report := runs.loop(model(), rows(384, 0), [rows(128, 1)], collator=collator), BASELINE)
    assert latest(report).score.task == task and latest(report).loss > 0


def test_a_ranking_whose_answer_always_comes_first_is_not_a_constant_target():
    def candidates(rows):
        ids = torch.tensor([[row["input_ids"][:4], [60, 61, 62, 63]] for row in rows])
        return ids, torch.zeros(len(rows), dtype=torch.long)

    class Ranker(Bag):
        def forward(self, ids):
            return super().forward(ids.flatten(0, 1)).view(len(ids), 2)

    report = runs.loop(Ranker(1), kit.topics(384), step=tuple_step, collator=candidates)
    assert kit.loud(report) == [] and runs.counted(report) == []


@slow
@pytest.mark.parametrize("how", ["wrapped", "in place"])
def test_a_compiled_model_is_counted_without_another_graph(tmp_path, how):
    task = "classification"

    def graphs(train):
        torch.compiler.reset()
        compiled, net = [], runs.TASKS[task][0]()
        options = {"backend": lambda graph, _: compiled.append(graph) or graph.forward, "dynamic": True}
        net = torch.compile(net, **options) if how == "wrapped" else net.compile(**options) or net
        args = {"remove_unused_columns": False, "label_names": ["labels"]}
        return train(runs.trainer(tmp_path, task, net=net, args=args)), len(compiled)

    report, count = graphs(kit.train)
    assert count == graphs(lambda built: built.train())[1]
    kit.quiet(report, BASELINE)
    assert latest(report).score.gain > 0.4 and latest(report, "train").score.gain > 0.4


@pytest.mark.parametrize(("planned", "shares"), [(60, (1, 1)), (400, (1, 1 / 8)), (0, (1, 1)), (10**5, (1, 1 / 8))])
def test_every_batch_of_a_short_run_is_counted_and_few_of_a_long_one(planned, shares):
    def share(first, end):
        starts = range(first, end, window.PERIOD)
        return sum(max(window.last_counted(start, planned) + 1 - start, 0) for start in starts) / (end - first)

    assert (share(0, 16), share(16, 64)) == shares
    assert (share(512, 1024), share(4096, 8192)) == (1 / 16, 1 / 64)
