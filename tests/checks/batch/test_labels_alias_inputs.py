import random

import datasets
import pytest
import torch
from transformers import Trainer

import trainguard
from tests import kit
from tests.kit import MASK, PAD

RULE = "labels-alias-inputs"


def copied(value, correct):
    return value if not correct else value.clone() if isinstance(value, torch.Tensor) else value.copy()


def classic(rows, correct):
    batch = kit.padded(rows)
    labels = copied(batch["input_ids"], correct)
    labels[labels == PAD] = -100  # write
    return {**batch, "labels": labels}


def masked_fill(rows, correct):
    batch = kit.padded(rows)
    labels = copied(batch["input_ids"], correct).masked_fill_(batch["attention_mask"] == 0, -100)  # write
    return {**batch, "labels": labels}


def random_prompt(rows, correct):
    batch = kit.padded(rows)
    labels = copied(batch["input_ids"], correct)
    labels[:, : random.randint(1, 2) + int(torch.randint(2, ()))] = -100  # write
    labels[labels == PAD] = -100
    return {**batch, "labels": labels}


def mask_made_afterwards(rows, correct):
    ids = kit.padded(rows)["input_ids"]
    labels = copied(ids, correct)
    labels[labels == PAD] = -100  # write
    return {"input_ids": ids, "labels": labels, "attention_mask": (ids != PAD).long()}


def mask_made_from_labels(rows, correct):
    ids = kit.padded(rows)["input_ids"]
    labels = copied(ids, correct)
    labels[labels == PAD] = -100  # write
    return {"input_ids": ids, "labels": labels, "attention_mask": (labels != -100).long()}


def cloned_too_late(rows, correct):
    batch = kit.padded(rows)
    labels = copied(batch["input_ids"], correct)
    labels[labels == PAD] = -100  # write
    return {**batch, "labels": labels.clone()}


def row_by_row(rows, correct):
    ids = [torch.tensor(row["input_ids"]) for row in rows]
    labels = [copied(row, correct) for row in ids]
    for row in labels:
        row[:2] = -100  # write
    pad = torch.nn.utils.rnn.pad_sequence
    return {"input_ids": pad(ids, True, PAD), "labels": pad(labels, True, -100)}


def in_lists(rows, correct):
    labels = [copied(row["input_ids"], correct) for row in rows]
    for row in labels:
        row[:2] = [-100, -100]  # write
    return {**kit.padded(rows), "labels": torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, labels)], True, -100)}


@pytest.mark.parametrize("arrow", [False, True])
@pytest.mark.parametrize(
    "collator",
    [
        pytest.param(classic, marks=pytest.mark.quick),
        masked_fill,
        random_prompt,
        mask_made_afterwards,
        mask_made_from_labels,
        cloned_too_late,
        row_by_row,
        in_lists,
    ],
)
def test_masking_through_an_alias_trains_like_the_correct_collator(tmp_path, collator, arrow):
    def build(correct):
        data = datasets.Dataset.from_list(kit.rows()) if arrow else kit.rows()
        return kit.trainer(tmp_path, data=data, collator=lambda rows: collator(rows, correct), args={"max_steps": 6})

    with pytest.raises(IndexError):
        build(False).train()
    fixed = build(True)
    report = kit.train(fixed)
    kit.quiet(report, RULE)
    assert report.findings == []
    expected = kit.outcome(fixed)

    faulty = build(False)
    finding = kit.only(kit.train(faulty), RULE)
    assert kit.outcome(faulty) == expected
    assert (finding.severity, finding.step, finding.count) == ("warning", 1, 6)
    assert finding.location.endswith(kit.line_of(collator, "# write"))


@pytest.mark.parametrize("collator", [classic, random_prompt])
def test_a_collator_with_state_is_called_once_for_each_batch(tmp_path, collator):
    def run(correct):
        rng = random.Random(1)
        built = kit.trainer(tmp_path, collator=lambda rows: collator(rng.sample(rows, len(rows)), correct))
        kit.train(built)
        return kit.outcome(built)

    assert run(False) == run(True)


def test_an_alias_that_appears_in_a_later_batch(tmp_path):
    def run(correct):
        built = kit.trainer(tmp_path, collator=lambda rows: random_prompt(rows, correct or kit.rows()[9] not in rows))
        return kit.train(built), kit.outcome(built)

    (report, repaired), (_, expected) = run(False), run(True)
    assert repaired == expected
    assert kit.only(report, RULE).step > 1
    assert kit.only(report, RULE).location.endswith(kit.line_of(random_prompt, "# write"))


def test_overlapping_slices_are_repaired_and_disjoint_ones_left(caplog):
    def overlapping(rows):
        ids = kit.padded(rows)["input_ids"]
        labels = ids[:, 1:]
        labels[labels == PAD] = -100
        return {"input_ids": ids[:, :-1], "labels": labels}

    def disjoint(rows):
        ids = kit.padded(rows)["input_ids"].repeat(1, 2)
        return dict(zip(("input_ids", "labels"), ids.chunk(2, dim=1), strict=True))

    trainguard.GuardedCollator(disjoint)(kit.rows())
    assert RULE not in caplog.text
    batch, expected = trainguard.GuardedCollator(overlapping)(kit.rows()), kit.collate(kit.rows())
    assert torch.equal(batch["input_ids"], expected["input_ids"][:, :-1])
    assert torch.equal(batch["labels"], expected["labels"][:, 1:])


def test_intact_inputs_are_only_a_note(tmp_path):
    def alias(rows):
        batch = kit.padded(rows)
        return {**batch, "labels": batch["input_ids"]}

    report = kit.assert_unchanged(lambda: kit.trainer(tmp_path, data=kit.rows(shortest=8, longest=8), collator=alias))
    assert kit.only(report, RULE).severity == "note"


@pytest.mark.parametrize("corrupt_first", [False, True])
@pytest.mark.parametrize("extra_read", [False, True])
def test_mlm_through_an_alias_is_never_guessed(tmp_path, corrupt_first, extra_read):
    def mlm(rows):
        batch = kit.padded(rows)
        ids = labels = batch["input_ids"]
        chosen = torch.rand(ids.shape) < 0.3
        if corrupt_first:
            ids[chosen] = MASK
        labels[~chosen] = -100
        if extra_read:
            labels[labels == PAD] = -100
        if not corrupt_first:
            ids[chosen] = MASK
        return {**batch, "labels": labels}

    finding = kit.stopped(kit.trainer(tmp_path, collator=mlm))
    assert (finding.rule, finding.evidence["outcome"]) == (RULE, "rewritten")


def test_a_write_through_numpy_is_caught(tmp_path):
    def through_numpy(rows):
        batch = kit.padded(rows)
        array = batch["input_ids"].numpy()
        array[array == PAD] = -100
        return {**batch, "labels": batch["input_ids"]}

    finding = kit.stopped(kit.trainer(tmp_path, collator=through_numpy))
    assert finding.rule == RULE
    assert finding.location.endswith(kit.line_of(through_numpy, ".numpy()"))

    restoring = kit.model()
    restoring.model.embed_tokens.register_forward_pre_hook(lambda _, args: (args[0].clamp(min=PAD),))
    assert kit.only(kit.train(kit.trainer(tmp_path, restoring, collator=through_numpy)), RULE).severity == "warning"


class MasksBefore(Trainer):
    correct = False

    def compute_loss(self, model, inputs, **kwargs):
        labels = copied(inputs["input_ids"], self.correct)
        labels[labels == PAD] = -100  # write
        return model(**inputs, labels=labels).loss


class MasksAfter(Trainer):
    correct = False

    def compute_loss(self, model, inputs, **kwargs):
        logits = model(inputs["input_ids"][:, :-1]).logits
        labels = copied(inputs["input_ids"], self.correct)[:, 1:]
        labels.masked_fill_(labels == PAD, -100)  # write
        return torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels)


@pytest.mark.parametrize("cls", [MasksBefore, MasksAfter])
def test_an_alias_inside_compute_loss(tmp_path, cls):
    def build(correct):
        built = kit.trainer(tmp_path, collator=kit.padded, cls=cls)
        built.correct = correct
        return built

    with pytest.raises((IndexError, RuntimeError)):
        build(False).train()
    fixed = build(True)
    kit.quiet(kit.train(fixed), RULE)
    expected = kit.outcome(fixed)
    faulty = build(False)
    finding = kit.only(kit.train(faulty), RULE)
    assert kit.outcome(faulty) == expected
    assert finding.location.endswith(kit.line_of(cls.compute_loss, "# write"))
    assert kit.only(trainguard.check(build(False)), RULE).location == finding.location


def test_corrupting_the_inputs_in_compute_loss_is_left_alone(tmp_path):
    class Corrupts(Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            inputs["input_ids"][:, 2] = MASK
            return model(**inputs).loss

    kit.quiet(kit.assert_unchanged(lambda: kit.trainer(tmp_path, cls=Corrupts)), RULE)


def test_ignoring_the_rule_keeps_the_repair(tmp_path):
    report = kit.train(kit.trainer(tmp_path, collator=lambda rows: classic(rows, False)), ignore=["batch"])
    assert report.findings == []
