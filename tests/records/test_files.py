"""Records of other versions open, and damaged ones are refused in one line."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import trainguard
from trainguard.records import record
from trainguard.records.example_file import EXAMPLES
from trainguard.records.sections import DataInfo, Example, Examples, RowHashes, RunHistory, RunInfo, Split

FORMAT_1 = Path(__file__).parents[1] / "verification/released/full"
"""A model of one layer after 4 steps, with a record of the last version that wrote format 1."""


@pytest.fixture
def path(tmp_path):
    made = record.read(FORMAT_1 / record.FOLDER / record.FINAL)
    made.run, made.history = RunInfo({"seed": 1}), RunHistory([(1, float("nan"), None)])
    made.data = DataInfo({"train": Split(1, {"raw": RowHashes([0], [1], [2])})})
    made.examples = Examples([Example({"input_ids": np.array([[5, 6]])})])
    record.write(made, tmp_path / record.FINAL)
    return tmp_path / record.FINAL


def rewrite(path, change=lambda document: None, tensors=lambda tensors: {}, **metadata):
    with safe_open(path, "pt") as file:
        stored = file.metadata()
    change(document := json.loads(stored["record"]))
    found = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(found | tensors(found), path, stored | {"record": json.dumps(document)} | metadata)


def refusal(path):
    with pytest.raises(record.Unreadable) as caught:
        record.read(path)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_format_1_is_migrated(tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "out")
    found = record.read(path := folder / record.FOLDER / record.FINAL)
    assert (found.step, found.model.model_class, found.tokens.tokenizer.size) == (4, "LlamaForCausalLM", 64)
    assert (found.run, found.data, found.examples, found.history) == (None,) * 4
    assert "match the trained model" in trainguard.verify(folder)._summary["outputs"]
    rewrite(path, tensors=lambda _: {"inputs.pixel_values": torch.tensor([[1.5]], dtype=torch.bfloat16)})
    assert record.read(path).model.inputs["pixel_values"].tolist() == [[1.5]]


def test_what_is_unknown_is_ignored(path):
    def change(document):
        document["future"], document["run"]["future"], document["model"]["future"] = [{}], 1, "x"
        del document["tokens"], document["run"]["command"]

    rewrite(path, change, lambda _: {"future": torch.zeros(2, dtype=torch.float8_e5m2)})
    found = record.read(path)
    assert (found.tokens, found.run, found.examples.held_out[0].row) == (None, RunInfo({"seed": 1}), None)


def test_reading_imports_no_torch(path):
    code = "import sys, pathlib; from trainguard.records.record import read; read(pathlib.Path(sys.argv[1]))"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules", path], check=True)


@pytest.mark.parametrize(
    ("place", "value", "cause"),
    [
        ("time", "now", "time has a value of type str, not float"),
        ("time", 1e300, "a time is out of range"),
        ("step", 10**30, "step has a number that is too large"),
        ("run", [], "run has a value of type list, not dict"),
        ("run.arguments.seed", json.loads("[" * 50 + "]" * 50), "run.arguments is nested too deeply"),
        ("model.precision", "float7", "model.precision has an unknown value"),
        ("model.weights.more", [[1], "frozen", [1], None], "model.weights does not match its sampled values"),
        ("model.outputs.shape", [1, 2], "model.outputs is inconsistent"),
        ("model.inputs.input_ids", "absent", "model.inputs names a tensor that is not in the file"),
        ("data.splits.train.hashes.raw.inputs", [], "the row hashes differ in number"),
        ("history.losses", [[1]], "history.losses has too few values"),
    ],
)
def test_a_wrong_value(path, place, value, cause):
    def change(document):
        *parents, last = place.split(".")
        for key in parents:
            document = document[key]
        document[last] = value

    rewrite(path, change)
    assert cause in refusal(path)


def test_a_wrong_file(path):
    rewrite(path, trainguard_record="3")
    assert refusal(path) == "the record has format 3, but this trainguard reads 2; upgrade trainguard"
    rewrite(path, trainguard_record="2", record="[" * 200_000)
    assert "nested too deeply" in refusal(path)
    path.write_bytes(path.read_bytes()[:-9])
    assert "it is cut off" in refusal(path)
    with path.open("wb") as file:
        file.truncate(record.MAX_BYTES + 1)
    assert "the limit is 64 MiB" in refusal(path)
    assert "it is not a file" in refusal(path.parent)


def test_the_examples_may_be_deleted_but_not_damaged(path):
    rewrite(
        path.with_name(EXAMPLES), lambda document: document["held_out"][0]["columns"]["input_ids"].update(width=2**40)
    )
    assert refusal(path).startswith(f"the record's {EXAMPLES} is damaged (the examples are too large)")
    assert record.read(path, examples=False).step == 4
    path.with_name(EXAMPLES).unlink()
    assert "is missing" in record.read(path).examples.why_none
