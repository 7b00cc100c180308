"""Real runs, compared as a user would."""

import json
import os
import re
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
import torch
import transformers
from datasets import Dataset
from torch.utils.data import DataLoader
from transformers import DataCollatorForSeq2Seq

import trainguard
from tests import kit
from tests.verification import runs
from trainguard import cli
from trainguard.records import record as records

ROOT = Path(__file__).parents[2]
TEMPLATE = "{% for m in messages %}{{ 'w5' if m.role == 'user' else 'w6' }} {{ m.content }} </s> {% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}w6 {% endif %}"
SCRIPT = "<script>alert(1)</script>"


def chat(output, *, shift=0, template=TEMPLATE, frozen=False, **arguments):
    trl = pytest.importorskip("trl")
    questions, answers = kit.texts(24, longest=6), kit.texts(25, longest=6, seed=1)[shift:]
    rows = [
        {"prompt": [{"role": "user", "content": question}], "completion": [{"role": "assistant", "content": answer}]}
        for question, answer in zip(questions, answers, strict=False)
    ]
    net = kit.model()
    net.model.layers[0].requires_grad_(not frozen)
    built = trl.SFTTrainer(
        net,
        kit.arguments(output, trl.SFTConfig, gradient_checkpointing=False, **arguments),
        train_dataset=Dataset.from_list(rows),
        processing_class=kit.tokenizer(chat_template=template),
    )
    kit.train(built, select=["saved", "update"])
    built.save_model()
    return Path(output)


def plain(output, net=None, **arguments):
    built = kit.trainer(output, net, args=arguments)
    kit.train(built, select=["saved", "update"])
    built.save_model()
    return built


def changes(a=None, b=None):
    return [(x.section, x.name) for x in trainguard.diff(a, b) if x.section != "results" and not x.follows_from]


@pytest.fixture(scope="module")
def first():
    return chat("first").resolve()


@pytest.mark.parametrize("masked", [[0, 1], [0, 1, 2, -1]], ids=["shorter prompt", "last token"])
def test_another_loss_mask_is_not_another_dataset(project, masked):
    for name, places in (("a", [0, 1, 2]), ("b", masked)):
        rows = [row | {"labels": list(row["input_ids"])} for row in kit.rows(32, 8, 12)]
        for row, place in product(rows, places):
            row["labels"][place] = -100
        collator = DataCollatorForSeq2Seq(kit.tokenizer())
        built = kit.trainer(name, None, Dataset.from_list(rows), collator=collator, processing_class=kit.tokenizer())
        kit.train(built, select=["saved", "update"])
        built.save_model()
    assert changes("a", "b") == [("data", "train targets")]
    assert "are the same, but" in (text := str(trainguard.diff("a", "b"))) and "losses on train do not show" in text


@pytest.fixture
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def command(capfd):
    def run(*arguments):
        capfd.readouterr()
        return cli.run(["diff", *map(str, arguments)]), *capfd.readouterr()

    return run


@pytest.mark.parametrize(
    ("change", "expected", "words", "step"),
    [
        ({"learning_rate": 1e-2}, ("settings", "learning_rate"), "learning_rate: 0.001 -> 0.01", 2),
        ({"shift": 1}, ("data", "train targets"), "they are shifted by 1 row", 1),
        ({"template": "w7 " + TEMPLATE}, ("tokens", "chat template"), "w7 w5 Question", 1),
        ({"frozen": True}, ("model", "trained parameters"), "frozen only in B: model.layers.0", 2),
        ({"seed": 7}, ("settings", "seed"), "seed: 42 -> 7", 1),
        ({"completion_only_loss": False}, ("settings", "completion_only_loss"), "None -> False", 1),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_the_real_change_is_first_and_alone(first, command, tmp_path, change, expected, words, step):
    second = chat(tmp_path / "second", **change)
    status, out, _ = command(first, second)
    assert (status, changes(first, second)) == (0, [expected]), out
    assert words in out
    assert f"the training losses first differ at step {step}:" in out
    document = json.loads(command("--format", "json", first, second)[1])
    assert (document["differences"][0]["section"], document["differences"][0]["name"]) == expected


def test_a_warning_that_only_one_run_had_is_named(first, tmp_path):
    copy = shutil.copytree(kit.run_folder(first), tmp_path / "copy")
    findings = [{"rule": "loss-spike", "severity": "warning"}, {"rule": "other", "severity": "note"}, None]
    (copy / "report.json").write_text(json.dumps({"findings": findings}))
    assert "only B had warning[loss-spike]" in trainguard.diff(first, copy).notes


def test_an_upgraded_library(first, tmp_path):
    """One environment has one version, so the record is given another."""
    path = kit.run_folder(second := chat(tmp_path / "second")) / records.FINAL
    record = records.read(path)
    record.run.versions["transformers"], record.run.arguments["adam_beta2"] = "99.0", 0.95
    records.write(record, path)
    version, default = trainguard.diff(first, second)
    assert (version.section, version.a, version.b) == ("versions", transformers.__version__, "99.0")
    assert (default.name, default.follows_from) == ("adam_beta2", "transformers")


def test_two_runs_of_one_config_do_not_differ_and_need_no_torch(first):
    chat("again")
    code = "import sys, trainguard; from trainguard import cli; assert not trainguard.diff('first', 'again')\n"
    code += "assert cli.run(['diff', 'first', 'again', '--html', 'diff.html']) == 0\n"
    code += "assert not {'torch', 'transformers', 'datasets'} & set(sys.modules)"
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=env, check=False)
    assert (done.returncode, done.stdout.splitlines()[-1:]) == (0, ["nothing differs"]), done.stdout + done.stderr


def test_the_page_overlays_the_curves_and_keeps_text_as_text(first, command, tmp_path):
    second = chat(tmp_path / "second", template=f"{SCRIPT}\x1b[2J {TEMPLATE}")
    status, out, _ = command(first, second, "--html", page := tmp_path / "new" / "diff.html")
    html = page.read_text()
    assert (status, "\x1b" in out + html, SCRIPT in html, "&lt;script&gt;" in html) == (0, False, False, True)
    assert html.partition("<svg")[2].partition("</svg>")[0].count("<polyline") == 2
    status, out, err = command(first, second, "--html", tmp_path)
    assert (status, out, "cannot be written" in err) == (2, "", True)


def test_the_ways_to_name_a_run(project):
    plain("out", **runs.SAVING)
    earlier = kit.run_folder("out")
    shutil.move("out", "renamed")
    plain("out", learning_rate=1e-2, **runs.SAVING)
    shutil.copytree("renamed", "only-checkpoints", ignore=lambda at, names: ["model.safetensors"] * (at == "renamed"))
    pairs = [(None, None), ("out", "out"), ("renamed", "out"), ("only-checkpoints", "out"), (earlier, "out")]
    for pair in [*pairs, ("renamed/checkpoint-2", "out/checkpoint-2"), (earlier / records.FINAL, "out")]:
        found = trainguard.diff(*pair)[0]
        assert (found.name, found.a, found.b) == ("learning_rate", 1e-3, 1e-2), pair
    assert trainguard.diff("out/checkpoint-2", "out").results["steps"] == (2, 4)
    assert repr(trainguard.diff("out/checkpoint-2", "out")).endswith("\nonly the number of steps differs")
    assert trainguard.diff(earlier, "renamed").notes == ["A and B are the same run"]
    shutil.rmtree("out")
    assert changes("renamed", "out") == [("settings", "learning_rate")]


def test_a_moved_project_and_a_merged_adapter(project, monkeypatch):
    def adapted(output, rank):
        net = transformers.AutoModelForCausalLM.from_pretrained("base")
        transformers.set_seed(0)
        return plain(output, runs.lora(net, r=rank), learning_rate=1e-2).model

    runs.base("base")
    adapted("before", 4)
    monkeypatch.chdir(shutil.move(project, project.with_name("moved")))
    adapted("after", 4)
    assert trainguard.diff("before", "after").differences == []
    adapted("wider", 8).merge_and_unload().to(torch.bfloat16).save_pretrained("merged")
    assert changes("after", "merged") == [("model", "adapter_config.r")]
    with pytest.raises(ValueError, match="base: no guarded run has trained the weights in it"):
        trainguard.diff("base", "after")


def test_a_resumed_run_has_the_same_model_and_results(project):
    plain("whole", **runs.SAVING)
    plain("resumed", **runs.SAVING)
    built = kit.trainer("resumed", args=runs.SAVING)
    kit.guard(built, select=["saved", "update"])
    built.train(resume_from_checkpoint="resumed/checkpoint-2")
    result = trainguard.diff("whole", "resumed")
    assert (result.differences, "B was resumed from step 2" in repr(result)) == ([], True), result


def test_loops_are_found_by_what_they_saved(project):
    for name, rate in (("a.pt", 1e-3), ("same.pt", 1e-3), ("b.pt", 1e-2)):
        net = kit.model().train()
        optimizer = torch.optim.AdamW(net.parameters(), lr=rate)
        guard = trainguard.LoopGuard(None, net, optimizer, select=["saved", "update"])
        for batch in guard.watch(DataLoader(kit.rows(), batch_size=4, collate_fn=kit.collate)):
            net(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.save(net.state_dict(), name)
        if name == "same.pt":
            assert repr(trainguard.diff()).endswith("\nnothing differs")
    assert changes("a.pt", "b.pt") == changes() == [("settings", "learning_rate")]


def test_each_epoch_that_a_loop_saved_is_found(project):
    net = kit.model().train()
    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-2)
    guard = trainguard.LoopGuard(None, net, optimizer, select=["saved", "update"])
    for name in ("one", "two"):
        for batch in guard.watch(DataLoader(kit.rows(), batch_size=4, collate_fn=kit.collate)):
            net(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        net.save_pretrained(name)
    assert trainguard.diff("one", "two").results["steps"] == (4, 8)


def test_loops_that_load_their_best_epoch_and_leave_a_layer_out(project):
    for name, skipped in (("a", "none"), ("b", "layers.0.")):
        net = kit.model().train()
        optimizer = torch.optim.AdamW([p for key, p in net.named_parameters() if skipped not in key], lr=1e-2)
        guard, best = trainguard.LoopGuard(None, net, optimizer, select=["saved"]), None
        for _ in range(2):
            for batch in guard.watch(DataLoader(kit.rows(), batch_size=4, collate_fn=kit.collate)):
                net(**batch).loss.backward()
                optimizer.step()
                net.zero_grad()
            best = best or {key: value.clone() for key, value in net.state_dict().items()}
        net.load_state_dict(best)
        net.save_pretrained(name)
        guard.close()
    assert changes() == changes("a", "b") == [("model", "updated parameters")]
    assert trainguard.diff()[0].note == "never updated in B: model.layers.0"


def test_a_released_record_is_compared_as_far_as_it_goes(first, command):
    status, out, _ = command(ROOT / "tests/verification/released/out", first)
    assert (status, "model: adapters" in out, "not compared: data: A did not record it" in out) == (0, True, True), out


def test_bad_input_is_one_line(project, command):
    def refused(*arguments):
        status, out, err = command("--format", "json", *arguments)
        assert (status, json.loads(out)["verdict"], err.count("\n")) == (2, "incomplete", 1), err
        assert command(*arguments) == (2, "", err)
        return err

    assert "no guarded training run" in refused()
    plain("out")
    assert "only one guarded training run" in refused()
    assert "give two runs" in refused("out")
    assert "out/typo: no such folder" in refused("out", "out/typo")
    Path("notes.txt").write_text("text")
    assert "belongs to no guarded run" in refused("notes.txt", "out")
    plain("out")
    path = kit.run_folder("out") / records.FINAL
    whole = path.read_bytes()
    path.write_bytes(whole.replace(b'"trainguard_record":"2"', b'"trainguard_record":"9"'))
    assert "upgrade trainguard" in refused("out", "out")
    path.write_bytes(whole[:200])
    assert "damaged" in refused()
    path.unlink()
    assert "the run has no record" in refused("out", "out")


def test_a_run_that_an_error_stopped_is_named_with_that_error(tmp_path, monkeypatch):
    def stopped(output, **arguments):
        built = kit.trainer(output, args=arguments)
        step = built.training_step

        def with_nan(model, *given):
            loss = step(model, *given)
            next(model.parameters()).grad.mul_(torch.nan if built.state.global_step == 2 else 1)
            return loss

        built.training_step = with_nan
        assert kit.stopped(built).step == 3

    monkeypatch.chdir(tmp_path)
    said = r"was stopped by error\[nonfinite-update\] at step 3"
    unrecorded = f"{said}, before a record was written; fix that error and train again"
    plain("first")
    stopped("broken")
    for runs_given in ((), ("first", "broken")):
        with pytest.raises(ValueError, match=unrecorded):
            trainguard.diff(*runs_given)
    assert re.search(unrecorded, repr(trainguard.verify("first", run="broken")))
    plain("second")
    assert re.search(f"left out: .trainguard/\\S+ {unrecorded}", "\n".join(trainguard.diff().notes))
    stopped("saved", save_strategy="steps", save_steps=2)
    assert re.search(f"B {said}; it is compared as it was at step 2", "\n".join(trainguard.diff().notes))
