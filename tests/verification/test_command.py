"""`trainguard verify`, and bad input."""

import json
import pickle
import shutil
import zipfile

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import trainguard
from tests import kit
from tests.verification import runs
from trainguard import cli
from trainguard.verification import memory

RECORD = "_trainguard/record-final.safetensors"


@pytest.fixture
def verify(capfd):
    def verify(*arguments):
        capfd.readouterr()
        return cli.run(["verify", *map(str, arguments)]), *capfd.readouterr()

    return verify


@pytest.fixture
def refusal(verify):
    def refusal(*arguments):
        status, out, err = verify(*arguments)
        assert (status, out, len(err.splitlines())) == (2, "", 1), out + err
        return err

    return refusal


def test_statuses_and_formats(saved, verify, tmp_path):
    status, out, err = verify(saved, "--html", tmp_path / "page.html")
    assert (status, err) == (0, "")
    lines = out.rpartition("\n\n")[2].splitlines()
    assert [line.partition(":")[0] for line in lines] == [
        "folder",
        "record",
        "outputs",
        "results",
        "answers",
        "did it learn? Too early to tell",
        "pass",
    ]
    assert "outputs: match the trained model (" in out
    assert "record-final" in (tmp_path / "page.html").read_text()
    hf.GenerationConfig(eos_token_id=9).save_pretrained(saved)
    options = [], ["--strict"], ["--strict", "--ignore", runs.INFERENCE]
    assert [verify(saved, *each)[0] for each in options] == [0, 1, 0]
    runs.rewrite(saved / "model.safetensors", runs.prefixed("module."))
    status, out, _ = verify(saved, "--format", "json")
    assert (status, json.loads(out)["verdict"]) == (1, "fail")


def test_the_warnings_of_the_run_are_named(tmp_path, verify):
    def unshifted(model, inputs):
        logits = model(input_ids=inputs["input_ids"]).logits
        return torch.nn.functional.cross_entropy(logits.transpose(1, 2), inputs["labels"])

    class Own(hf.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            return unshifted(model, inputs)

    kit.only(kit.train(built := kit.trainer(tmp_path / "out", cls=Own)), "label-shift")
    built.save_model()
    assert "\ntraining: the run had warning[label-shift]; " in verify(tmp_path / "out")[1]


def test_folders_without_a_model(tmp_path, refusal, verify):
    assert "no such folder" in refusal(tmp_path / "nowhere")
    assert "no weights found" in (said := refusal(tmp_path)) and "Call trainer.save_model()" in said
    assert json.loads(verify(tmp_path, "--format", "json")[1])["verdict"] == "incomplete"
    assert trainguard.verify(tmp_path).verdict == "incomplete"
    save_file({"anything": torch.ones(2)}, tmp_path / "model.safetensors")
    assert "config.json is missing" in refusal(tmp_path)
    assert "pass its folder" in refusal(tmp_path / "model.safetensors")
    assert "no record found" in refusal(tmp_path, "--run", tmp_path)
    assert "unknown rule" in refusal(tmp_path, "--ignore", "nothing")


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json", RECORD])
@pytest.mark.parametrize("damage", [lambda data: data[:-40], lambda data: b"<html>", lambda data: b""])
def test_a_truncated_or_foreign_file(saved, refusal, name, damage):
    (saved / name).write_bytes(damage((saved / name).read_bytes()))
    assert name in refusal(saved)


def test_a_record_of_another_format(saved, refusal):
    save_file({"weights": torch.ones(1)}, saved / RECORD, {"trainguard_record": "3"})
    assert "upgrade trainguard" in refusal(saved)
    save_file({"weights": torch.ones(1)}, saved / RECORD, {"trainguard_record": "1", "record": "{}"})
    assert "damaged" in refusal(saved)


def test_an_absent_base(tmp_path, refusal):
    runs.lora(runs.base(tmp_path / "base")).save_pretrained(tmp_path / "adapter")
    (tmp_path / "base/model.safetensors").unlink()
    assert "has no weights" in refusal(tmp_path / "adapter")
    shutil.rmtree(tmp_path / "base")
    assert f"its base model {tmp_path / 'base'} cannot be loaded" in refusal(tmp_path / "adapter")


@pytest.mark.parametrize(
    ("shard", "command"),
    [
        ("pytorch_model_fsdp_0/__0_0.distcp", "accelerate merge-weights"),
        ("global_step2/a_model_states.pt", "zero_to_fp32"),
    ],
)
def test_distributed_shards(tmp_path, refusal, shard, command):
    (tmp_path / shard).parent.mkdir()
    (tmp_path / shard).touch()
    assert command in refusal(tmp_path)


def test_a_model_too_large_for_the_machine(saved, refusal, monkeypatch):
    size = kit.model().num_parameters()
    monkeypatch.setattr(memory, "free_bytes", lambda: 3 * size)
    assert "16-bit" in runs.clean(saved)._summary["outputs"]
    monkeypatch.setattr(memory, "free_bytes", lambda: size)
    assert f"its {size:,} parameters needs" in refusal(saved)


class Marks:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_nothing_is_unpickled_unless_asked(saved, refusal, verify):
    with zipfile.ZipFile(saved / "training_args.bin", "w") as archive:
        archive.writestr("training_args/data.pkl", pickle.dumps(Marks(saved / "mark")))
    saved.joinpath("_trainguard").rename(saved.parent / "_trainguard")
    torch.save(load_file(saved / "model.safetensors"), saved / "pytorch_model.bin")
    (saved / "model.safetensors").unlink()
    assert "--allow-pickle" in refusal(saved)
    assert verify(saved, "--allow-pickle")[0] == 0
    assert not (saved / "mark").exists()


def test_no_remote_code_runs_unless_asked(saved, refusal, verify, monkeypatch, tmp_path):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    (saved / "own.py").write_text(
        f"import transformers\nopen({str(tmp_path / 'mark')!r}, 'w').close()\n"
        "class Own(transformers.LlamaForCausalLM): ..."
    )
    own = {"architectures": ["Own"], "auto_map": {"AutoModelForCausalLM": "own.Own"}}
    (saved / "config.json").write_text(json.dumps(json.loads((saved / "config.json").read_text()) | own))
    assert "--trust-remote-code" in refusal(saved)
    assert not (tmp_path / "mark").exists()
    with monkeypatch.context() as patch:  # Loading would register the class for every later Llama.
        patch.setattr(hf.AutoModelForCausalLM, "register", lambda *args, **kwargs: None)
        assert verify(saved, "--trust-remote-code")[0] == 0
    assert (tmp_path / "mark").exists()
