"""`check` of a script whose loop no Trainer runs."""

import textwrap
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState

from tests import kit
from tests.preflight import test_script
from trainguard.engine.accounting import NO_INPUT
from trainguard.engine.bad_input import BadInput

HEAD = """\
import os, datasets, torch, transformers
from accelerate import Accelerator, DeepSpeedPlugin
from torch.utils.data import DataLoader
from tests import kit
from trainguard import LoopGuard
rows, held_out, collate = kit.rows(24), kit.rows(8, seed=1), kit.collate
options, source, auto = {}, "causal", transformers.AutoModelForCausalLM
"""
BUILD = """
model = auto.from_pretrained(source)
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
loader, others = DataLoader(rows, 4, collate_fn=collate), DataLoader(held_out, 4, collate_fn=collate)
"""
PREPARE = """
accelerator = Accelerator(gradient_accumulation_steps=2, **options)
schedule = transformers.get_scheduler("linear", optimizer, 1, 3)
model, optimizer, loader, others, schedule = accelerator.prepare(model, optimizer, loader, others, schedule)
accelerator.init_trackers("run")
accelerator.save_state("out/start")
"""
PLAIN = "accelerator, backward = None, torch.Tensor.backward\n"
WATCH = "loader = LoopGuard(accelerator, model, optimizer, kit.tokenizer()%s).watch(%s)\n"
STEP = """
outputs = model(**batch)
loss = outputs.loss
total += loss.detach().float()
loss /= 2
"""
LOOP = """
model.train()
total = 0
for batch in loader:
%s
    accelerator.backward(loss) if accelerator else loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    open("trained", "w")
model.save_pretrained("saved")
"""
BAD_ID = "rows[22]['input_ids'][1] = 99\n"
TOPICS = "rows, held_out, collate = kit.topics(24), kit.topics(8, seed=1), kit.labelled\n"
TOPICS += "source, auto = 'classifier', transformers.AutoModelForSequenceClassification\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kit.model().save_pretrained("causal")
    kit.classifier().save_pretrained("classifier")
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    assert sorted(path.name for path in Path().iterdir()) == ["causal", "classifier", "train.py"]


def check(data="", step=STEP, prepare=PREPARE, *arguments, load_weights=True):
    """Passes on these tiny weights take less time than those on fake ones."""
    loop = LOOP % textwrap.indent(step, "    ")
    return test_script.check(data + BUILD + prepare + loop, *arguments, head=HEAD, load_weights=load_weights)


def reasons(report, rule):
    return " ".join(entry.reason for entry in report.skipped if entry.rule == rule)


def errors(report):
    return [(each.rule, each.split, each.rows) for each in report.findings if each.severity == "error"]


@pytest.mark.parametrize(("data", "load_weights"), [("", False), (TOPICS, True)])
def test_a_healthy_script_passes(data, load_weights):
    before = Accelerator.__init__, torch.Tensor.backward, torch.Tensor.to
    report = check(data, load_weights=load_weights)
    assert (report.verdict, report.findings, report.coverage.rows) == ("pass", [], 32)
    assert {"token-id-out-of-range", "label-out-of-range", "optimizer-misses-parameters"} <= set(report.checked)
    assert "arguments-swapped" in report.checked
    assert ("label-shift" in report.checked) == (not data)
    assert "evaluation code is not run" in reasons(report, "eval-would-fail")
    assert [entry.rule for entry in report.skipped if entry.reason == NO_INPUT] == []
    assert before == (Accelerator.__init__, torch.Tensor.backward, torch.Tensor.to)


@pytest.mark.slow
def test_a_gpu_script_needs_no_hardware_and_leaves_no_folder():
    data = "options = dict(mixed_precision='fp16', deepspeed_plugin=DeepSpeedPlugin(), log_with='wandb')\n"
    prepare = PREPARE + "os.mkdir('out'); accelerator.load_state('absent'); model = torch.compile(model)"
    step = "batch = {key: value.to('cuda').to(model.device) for key, value in batch.items()}" + STEP
    report = check(data, step, prepare, "--output_dir", "out", load_weights=False)
    assert (report.verdict, report.findings, report.coverage.rows) == ("pass", [], 32)
    assert "deepspeed_plugin, mixed_precision" in reasons(report, "script")
    assert "load_state" in reasons(report, "resume-mismatch")


@pytest.mark.parametrize(
    "prepare",
    [PREPARE, PREPARE + WATCH % ("", "loader"), PLAIN + WATCH % ("", "loader")],
    ids=["unedited", "guarded", "plain"],
)
def test_a_bad_id_in_a_late_row(prepare):
    assert errors(check(BAD_ID, prepare=prepare)) == [("token-id-out-of-range", "train", (22,))]


def test_a_bad_label_in_a_late_row_of_an_arrow_data_set():
    data = TOPICS + "rows[22]['labels'] = 3; rows = datasets.Dataset.from_list(rows)\n"
    assert errors(check(data, load_weights=False)) == [("label-out-of-range", "train", (22,))]


def test_a_stream_is_read_to_its_end():
    report = check(BAD_ID + "rows = kit.Stream(rows)\n")
    assert kit.only(report, "token-id-out-of-range").severity == "error"


def test_the_settings_of_the_scripts_own_guard_hold():
    report = check(BAD_ID, prepare=PLAIN + WATCH % (", severity={'token-id-out-of-range': 'warning'}", "iter(loader)"))
    assert kit.only(report, "token-id-out-of-range").severity == "warning"
    assert report.coverage.rows == 24


def test_the_parts_of_a_tuple_are_followed_to_their_arguments():
    data = TOPICS + "rows[22]['labels'] = 3; collate = lambda rows: tuple(kit.labelled(rows).values())\n"
    report = check(data, "loss = model(batch[0], attention_mask=batch[1], token_type_ids=None, labels=batch[2])[0]")
    assert errors(report) == [("label-out-of-range", "train", (22,))]


def test_a_column_that_is_passed_as_another():
    step = "loss = model(batch['input_ids'], token_type_ids=batch['attention_mask'], labels=batch['labels']).loss"
    finding = kit.only(check(TOPICS, step), "arguments-swapped")
    assert step in Path("train.py").read_text().splitlines()[int(finding.location.split(":")[1]) - 1]


def test_another_loader_may_have_labels_that_never_reach_the_model():
    report = check(TOPICS + "held_out[1]['labels'] = -1; held_out[6]['input_ids'][0] = 99\n")
    assert errors(report) == [("token-id-out-of-range", "eval", (6,))]
    assert kit.only(report, "label-out-of-range").severity == "warning"


@pytest.mark.parametrize(
    ("step", "verdict"),
    [
        ("loss = model(**batch).loss", "fail"),
        ("model(**batch); loss = model(**batch)['loss'].mean()", "fail"),
        ("loss = model(**batch).loss + model.lm_head.weight.sum()", "pass"),
        ("loss = model(**batch).logits.mean()", "pass"),
    ],
)
def test_only_the_models_own_loss_proves_that_nothing_is_trained(step, verdict):
    data = "collate = lambda rows: (batch := kit.collate(rows)) | {'labels': batch['labels'] * 0 - 100}\n"
    report = check(data, step)
    assert report.verdict == verdict
    assert ("custom loss" in reasons(report, "nothing-supervised")) == (verdict == "pass")


def test_a_loop_that_trains_on_a_loss_that_the_model_does_not_return():
    assert "returns no loss" in kit.only(check("collate = kit.padded\n"), "forward-failed").message


def test_labels_that_go_into_the_loops_own_loss_are_not_checked():
    step = "labels = batch.pop('labels') - 1\nloss = torch.nn.functional.cross_entropy(model(**batch).logits, labels)"
    report = check(TOPICS + "for row in rows: row['labels'] += 1\n", step)
    kit.quiet(report, "token-id-out-of-range")
    assert "custom loss" in reasons(report, "label-out-of-range")


@pytest.mark.parametrize(
    "change", ["batch['input_ids'].clamp_(max=63)", "batch['input_ids'] = batch['input_ids'] % 64"]
)
def test_a_loop_that_changes_its_batches_is_judged_by_its_call(change):
    report = check(BAD_ID, change + STEP)
    assert (report.verdict, report.findings, report.coverage.rows) == ("pass", [], 4)
    assert "only the call at train.py:" in reasons(report, "token-id-out-of-range")


def test_a_call_with_no_loader():
    report = check(step="ids = torch.tensor([[5, 99]]); loss = model(ids, labels=ids.clone()).loss")
    assert errors(report) == [("token-id-out-of-range", "train", ())]


def test_a_row_of_the_first_batch_that_cannot_be_collated():
    assert errors(check("rows[2]['input_ids'] = None\n")) == [("batch-build-failed", "train", (2,))]


def test_a_loop_that_calls_only_a_part_of_its_model_is_stopped():
    with pytest.raises(BadInput, match=r"trains without a Trainer.*LoopGuard"):
        check(step="loss = model.model(batch['input_ids'])[0].sum()")
