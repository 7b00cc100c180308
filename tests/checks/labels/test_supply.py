"""The rules that compare the data with its batches: each fault live and in preflight, its fix, its look-alikes."""

import math

import datasets
import pytest
import torch
import transformers as hf
import trl

import trainguard
from tests import kit
from tests.checks.labels.runs import fires, is_not_applicable, only_the_faulty_run_is_reported, passes
from tests.recipes import parts

CONTAINERS = {"list": list, "arrow": datasets.Dataset.from_list, "stream": kit.Stream}
containers = pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)


def weights_after(built):
    built.train()
    return kit.outcome(built)[0]


def prompted(column):
    def mark(ids):
        return [-100] * 3 + ids[3:] if column == "labels" else [0] * 3 + [1] * len(ids[3:])

    return [{**row, column: mark(row["input_ids"])} for row in kit.rows()]


def tuned(folder, data, collator=None, **kwargs):
    return kit.trainer(folder, None, data, collator or kit.collate, processing_class=kit.tokenizer(), **kwargs)


@containers
@pytest.mark.parametrize("column", ["labels", "assistant_masks"])
def test_a_prompt_mask_is_lost(tmp_path, container, column):
    def make():
        return tuned(tmp_path, container(prompted(column)))

    assert weights_after(make()) == weights_after(tuned(tmp_path, container(kit.rows())))
    finding = fires("prompt-mask-lost", make)
    assert (finding.evidence["column"], finding.evidence["removed"]) == (column, column != "labels")
    assert "'w" in finding.message


def test_the_stock_collator_replaces_masked_labels(tmp_path):
    data = [{"input_ids": row["input_ids"], "labels": [-100] * 3 + row["input_ids"][3:]} for row in kit.rows(16, 8, 8)]
    collator = hf.DataCollatorForLanguageModeling(kit.tokenizer(), mlm=False)
    assert len(fires("prompt-mask-lost", lambda: tuned(tmp_path, data, collator)).rows) == 4


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_collator_that_keeps_the_labels(tmp_path, side):
    passes(
        "prompt-mask-lost",
        lambda: tuned(tmp_path, prompted("labels"), hf.DataCollatorForSeq2Seq(kit.tokenizer(padding_side=side))),
    )


def test_labels_that_mask_only_padding(tmp_path):
    data = [
        {"input_ids": [*r["input_ids"], 0, 0], "labels": [-100, *r["input_ids"][1:], -100, -100]} for r in kit.rows()
    ]
    passes("prompt-mask-lost", lambda: tuned(tmp_path, data))


class Weighted(hf.Trainer):
    loss_is_scaled_for_ga = False

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        weights = inputs.get("weights", torch.ones(1))[:, None] * inputs.get("loss_mask", inputs["attention_mask"])
        logits = model(inputs["input_ids"], inputs["attention_mask"]).logits[:, :-1].transpose(1, 2)
        losses = torch.nn.functional.cross_entropy(logits, inputs["labels"][:, 1:], reduction="none")
        return (losses * weights[:, 1:]).mean()


def test_a_mask_that_reaches_a_custom_loss(tmp_path):
    def collator(rows):
        masks = [torch.tensor(row["loss_mask"]) for row in rows]
        return {**kit.collate(rows), "loss_mask": torch.nn.utils.rnn.pad_sequence(masks, batch_first=True)}

    passes(
        "prompt-mask-lost",
        lambda: tuned(tmp_path, prompted("loss_mask"), collator, cls=Weighted, args={"remove_unused_columns": False}),
    )


def with_weights(rows):
    extra = {"weights": torch.tensor([row["weights"] for row in rows])} if "weights" in rows[0] else {}
    return {**kit.collate(rows), **extra}


@containers
def test_weights_are_dropped(tmp_path, container):
    def make(data=None, **args):
        data = data or [{**row, "weights": 1.0 + i} for i, row in enumerate(kit.rows())]
        return tuned(tmp_path, container(data), with_weights, cls=Weighted, args=args)

    assert weights_after(make()) == weights_after(make(kit.rows())) != weights_after(make(remove_unused_columns=False))
    assert fires("column-dropped", make).evidence["column"] == "weights"
    passes("column-dropped", lambda: make(remove_unused_columns=False))


def classifier(folder, data):
    net = kit.model("bert", hf.AutoModelForSequenceClassification)
    return kit.trainer(folder, net, datasets.Dataset.from_list(data), hf.DataCollatorWithPadding(kit.tokenizer()))


@pytest.mark.parametrize("name", ["target", "Label"])
def test_targets_are_dropped(tmp_path, name):
    data = [{**row, name: i % 2} for i, row in enumerate(kit.rows())]
    with pytest.raises(ValueError, match="did not return a loss"):
        classifier(tmp_path, data).train()
    report = trainguard.check(classifier(tmp_path, data))
    assert kit.loud(report) == ["column-dropped", "forward-failed"]
    assert f"Rename {name!r} to 'labels'" in report.findings[0].fix
    assert kit.stopped(classifier(tmp_path, data), severity={"column-dropped": "error"}).step == 1


def test_columns_that_are_not_for_the_loss(tmp_path):
    extra = {"text": "w5", "weights": "heavy", "weight": 2.5, "target": 1}
    passes(
        "column-dropped",
        lambda: classifier(tmp_path, [{**row, **extra, "id": i, "label": i % 2} for i, row in enumerate(kit.rows())]),
    )


class Copied(kit.Stream):
    def __iter__(self):
        yield from self.items


def streamed(folder, stream, **args):
    return tuned(folder, stream, args={"dataloader_num_workers": 2, "per_device_train_batch_size": 8, **args})


def test_workers_copy_a_stream(tmp_path):
    def make():
        return streamed(tmp_path, Copied(kit.rows(32)))

    first, second, *_ = make().get_train_dataloader()
    assert torch.equal(first["input_ids"], second["input_ids"])
    assert fires("repeated-batches", make, step=2).evidence == {"workers": 2, "rows": 8}


@pytest.mark.parametrize(
    ("stream", "args"),
    [
        (kit.Stream(kit.rows(16)), {}),
        (kit.Stream(kit.rows(16)), {"dataloader_persistent_workers": True}),
        (kit.Stream([row for row in kit.rows(4) for _ in range(2)] * 4), {}),
    ],
    ids=["later epochs", "persistent workers", "tiny"],
)
def test_streams_that_are_not_copied(tmp_path, stream, args):
    passes("repeated-batches", lambda: streamed(tmp_path, stream, **args))


def test_one_worker_needs_no_sharding(tmp_path):
    def make():
        return streamed(tmp_path, Copied(kit.rows(8) * 4), dataloader_num_workers=1)

    is_not_applicable("repeated-batches", make, "several DataLoader workers")


def preferences(shared="", equal=0):
    answers = zip(kit.texts(), kit.texts(seed=1), kit.texts(seed=2), strict=True)
    return [
        {"prompt": prompt[:2], "chosen": f" {shared} {good}", "rejected": f" {shared} {good if i < equal else bad}"}
        for i, (prompt, good, bad) in enumerate(answers)
    ]


def dpo(folder, data, **args):
    net, reference = (kit.model(attention_dropout=0.0) for _ in range(2))
    return parts.trl_trainer(folder, trl.DPOTrainer, trl.DPOConfig, data, net, args=args, ref_model=reference)


@pytest.mark.skipif(trl.__version__.startswith("0."), reason="TRL 0.x cuts pairs in the loss, and keeps their ends")
def test_truncation_makes_pairs_equal(tmp_path):
    data = preferences("w7 w8 w9 w10 w11 w12 w13 w14")
    silent = dpo(tmp_path, data, max_length=8)
    silent.train()
    assert [entry["loss"] for entry in silent.state.log_history[:-1]] == pytest.approx([math.log(2)] * 4, abs=1e-4)
    finding = fires("preference-pair-degenerate", lambda: dpo(tmp_path, data, max_length=8))
    assert "after 8 tokens" in finding.message
    assert len(finding.rows) == 4
    passes("preference-pair-degenerate", lambda: dpo(tmp_path, data, max_length=32))


def test_a_reward_model_with_equal_pairs(tmp_path):
    def make():
        net = kit.model(auto=hf.AutoModelForSequenceClassification, num_labels=1)
        return parts.trl_trainer(tmp_path, trl.RewardTrainer, trl.RewardConfig, preferences(equal=16), net)

    fires("preference-pair-degenerate", make)


def test_one_equal_pair_over_many_epochs(tmp_path):
    passes("preference-pair-degenerate", lambda: dpo(tmp_path, preferences(equal=1)[:4], max_steps=6))


def captioned(folder, limit, long_row):
    data = parts.captions()
    data[long_row]["input_ids"] = [9] * 14 + data[long_row]["input_ids"]
    return kit.trainer(folder, parts.llava(), data, lambda rows: parts.collate_captions(rows, limit))


@pytest.mark.parametrize("row", [0, 13])
def test_truncation_cuts_an_image(tmp_path, row):
    with pytest.raises(ValueError, match="do not match"):
        captioned(tmp_path, 17, row).train()
    for finding in (
        kit.only(trainguard.check(captioned(tmp_path, 17, row)), "image-token-mismatch"),
        kit.stopped(captioned(tmp_path, 17, row)),
    ):
        assert (finding.rule, finding.rows) == ("image-token-mismatch", (row,))
        assert sorted(finding.evidence["placeholders"]) == [2, 4, 4, 4]
        assert "truncation at 17 tokens falls inside an image" in finding.message


def test_images_that_fit(tmp_path):
    passes("image-token-mismatch", lambda: captioned(tmp_path, None, 13))


def weighted(folder, **args):
    return tuned(folder, [{**row, "weights": 2.0} for row in kit.rows()], with_weights, cls=Weighted, args=args)


FAULTY_OR_NOT = {
    "prompt-mask-lost": lambda folder, faulty: tuned(
        folder, prompted("labels"), None if faulty else hf.DataCollatorForSeq2Seq(kit.tokenizer())
    ),
    "column-dropped": lambda folder, faulty: weighted(folder, remove_unused_columns=faulty),
    "preference-pair-degenerate": lambda folder, faulty: dpo(folder, preferences(equal=16 * faulty), max_steps=1),
}


@pytest.mark.quick
@pytest.mark.parametrize("rule", FAULTY_OR_NOT)
def test_each_rule_alone(tmp_path, rule):
    only_the_faulty_run_is_reported(rule, *(FAULTY_OR_NOT[rule](tmp_path, faulty) for faulty in (True, False)))
