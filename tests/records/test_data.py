"""A dataset's fingerprints tell its inputs from its targets, and ignore its order and its place."""

import datasets
import numpy as np
import pytest

from tests import kit
from trainguard.core.facts.setup import ModelFacts
from trainguard.records.data import describe_dataset
from trainguard.records.diff import diff
from trainguard.records.record import Record
from trainguard.records.sections import DataInfo
from trainguard.records.stored_rows import MAX_ROWS

CAUSAL = ModelFacts(vocabulary=64, causal=True)
QUESTIONS, ANSWERS = ([row["input_ids"][:-1] for row in kit.rows(24, seed=seed)] for seed in (0, 1))
TURN = 70


def chat(question, answer):
    return {"messages": [{"role": "user", "content": str(question)}, {"role": "assistant", "content": str(answer)}]}


FORMS = {
    "chat": ("raw", chat),
    "completion": ("raw", lambda q, a: {"prompt": str(q), "completion": str(a)}),
    "class": ("raw", lambda q, a: {"text": str(q), "label": a[0]}),
    "speech": ("raw", lambda q, a: {"audio": {"bytes": bytes(q), "path": None}, "sentence": str(a)}),
    "one text": ("divided", lambda q, a: {"id": "x", "text": f"Question: {q} is it?\nAnswer: {a}"}),
    "rendered": ("divided", lambda q, a: {"text": f"<|start|>user\n{q}<|end|>\n<|start|>bot\n{a}<|end|>\n"}),
    "two lines": ("divided", lambda q, a: {"text": f"{q}\n{a}\n"}),
    "masked": ("encoded", lambda q, a: {"input_ids": q + a, "labels": [-100] * len(q) + a}),
    "mask": ("encoded", lambda q, a: {"input_ids": q + a, "completion_mask": [0] * len(q) + [1] * len(a)}),
    "template": ("encoded", lambda q, a: {"input_ids": [TURN, *q, 2, TURN, *a, 2]}),
    "plain text": ("encoded", lambda q, a: {"input_ids": [80, *q, 81, *a, 2]}),
}


def prints(data, kind, facts=CAUSAL):
    hashes = describe_dataset(data, facts, [TURN]).hashes[kind]
    return np.array([hashes.inputs_fingerprint, hashes.targets_fingerprint, hashes.pairs_fingerprint])


@pytest.mark.parametrize("store", [list, datasets.Dataset.from_list])
@pytest.mark.parametrize("form", FORMS)
def test_shifted_answers(form, store):
    kind, make = FORMS[form]
    rows = list(map(make, QUESTIONS, ANSWERS))
    before = prints(rows, kind)
    assert (prints(store(rows[::-1]), kind) == before).all()
    shifted = store(list(map(make, QUESTIONS, [*ANSWERS[1:], ANSWERS[0]])))
    assert (prints(shifted, kind) == before).tolist() == [True, True, False]


@pytest.mark.parametrize("form", ["chat", "one text"])
@pytest.mark.parametrize(
    ("count", "lost", "shuffled"), [(24, 1, False), (24, 0, True), (2500, 0, False), (2500, 1, False), (2500, 0, True)]
)
def test_a_shift_is_named_in_a_dataset_of_any_size_and_order(form, count, lost, shuffled):
    def record(rows, shift):
        data = datasets.Dataset.from_list([FORMS[form][1](f"q{n}", f"a{n + shift}") for n in range(rows)])
        split = describe_dataset(data.shuffle(0) if shuffled else data, CAUSAL, [])
        return Record(time=0.0, step=1, data=DataInfo({"train": split}))

    (change,) = (each for each in diff(record(count, 0), record(count - lost, 1)) if not each.follows_from)
    assert (change.name, "shifted by 1 row" in change.note) == ("train targets", True), change


def test_a_large_dataset_is_sampled_whatever_its_order():
    data = datasets.Dataset.from_dict({"text": list(map(str, range(3000))), "label": [0, 0, 1] * 1000})
    split = describe_dataset(shuffled := data.shuffle(1), ModelFacts(classes=2), [])
    assert (split.rows, split.sampled, split.hashes["raw"].is_whole) == (3000, MAX_ROWS, False)
    assert (prints(shuffled, "raw") == prints(data, "raw")).all()
    assert shuffled[split.hashes["raw"].numbers[0]]["text"] == "0"
    assert 0.3 < split.label_counts["1"] / MAX_ROWS < 0.37


def test_moved_files_and_a_transform():
    def images(folder):
        rows = [{"image": {"bytes": None, "path": f"{folder}/{i}.png"}, "label": i % 2} for i in range(8)]
        return datasets.Dataset.from_list(rows).with_transform(lambda rows: 1 / 0)

    assert (prints(images("/one/data"), "raw") == prints(images("/other/set"), "raw")).all()


@pytest.mark.parametrize("facts", [CAUSAL, ModelFacts(classes=2, problem_type="")])
@pytest.mark.parametrize(
    "rows",
    [
        [],
        [{}, {}],
        ["text", 3, None, object()],
        [{"input_ids": [], "labels": None}, {"input_ids": None, "labels": []}, {"input_ids": [1, None]}],
        [{"input_ids": [], "labels": []}] * 9,
        [{"input_ids": [[1, 2], [3]], "labels": [[0], [1, 1]], "attention_mask": [0]}],
        [{"input_ids": 3, "labels": 2**70, "messages": [{"role": [1, 2]}], 5: "\ud800"}],
        [{"input_ids": [1.5, 2.5], "labels": [float("nan"), 1e300]}] * 9,
        [(np.zeros((0, 3)), np.array(["a"]))],
    ],
)
def test_odd_rows(rows, facts):
    assert describe_dataset(rows, facts, [1]).rows == len(rows)
    try:
        arrow = datasets.Dataset.from_list(rows)
    except Exception:
        return
    assert describe_dataset(arrow, facts, [1]).rows == len(arrow)
