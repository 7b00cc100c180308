"""A run that resumes, or that starts from a saved model, is compared with the run that it continues."""

import shutil
from contextlib import closing, nullcontext
from pathlib import Path

import peft
import pytest
import torch
import transformers
from accelerate import Accelerator
from safetensors.torch import load_file, save_file
from tqdm import tqdm

import trainguard
from tests import kit
from trainguard.compat.peft_ import loads_by_state_dict
from trainguard.records import record as records
from trainguard.runtime.autopatch import AutoGuard

RULE = "resume-mismatch"
CHECKPOINT = "out/checkpoint-2"
SELECT = [RULE, "saved-model-differs", "worse-than-before", "loss-spike"]
"""The record is kept for `verify`, and the steps' losses are read for the rules about the curve."""
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _own_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lora(base=None, **options):
    return peft.get_peft_model(kit.model() if base is None else base, peft.LoraConfig(**options))


def other_base():
    base = kit.model()
    torch.manual_seed(1)
    return type(base)(base.config)


def filtered():
    """As alpaca-lora does it."""
    net = lora()
    everything = net.state_dict
    net.state_dict = lambda *args, **kwargs: peft.get_peft_model_state_dict(net, everything())
    return net


def first(net=None, data=None, collator=kit.collate, *, guarded=True, **args):
    built = kit.trainer(
        "out", net, data, collator, args={"save_strategy": "steps", "save_steps": 2, "max_steps": 2} | args
    )
    kit.train(built, select=SELECT) if guarded else built.train()
    return built


def resume(net=None, data=None, *, checkpoint=CHECKPOINT, callbacks=None, **args):
    built = kit.trainer("out", net, data, args={"resume_from_checkpoint": checkpoint} | args, callbacks=callbacks)
    callback = kit.guard(built, select=SELECT)
    built.train(checkpoint)
    return built, callback.report


def second_stage(net, data=None, collator=kit.collate):
    return kit.train(kit.trainer("second", net, data, collator, args={"max_steps": 1}), select=SELECT)


def messages(report):
    return [finding.message for finding in report.findings]


def assert_nothing(report):
    kit.quiet(report, RULE)
    assert report.findings == []


@pytest.mark.quick
@pytest.mark.parametrize("guarded", [True, pytest.param(False, marks=slow)])
def test_settings_that_the_checkpoint_overrides(guarded):
    first(guarded=guarded, weight_decay=0.1)
    changed = {"learning_rate": 1e-5, "weight_decay": 0.2, "save_strategy": "steps", "save_steps": 3}
    planned = kit.trainer("out", args=changed | {"resume_from_checkpoint": CHECKPOINT})
    foreseen = messages(trainguard.check(planned, select=[RULE]))
    built, report = resume(**changed)
    assert messages(report) == foreseen
    used = {each.evidence["key"]: each.evidence["used"][0] for each in report.findings}
    assert used == {"learning_rate": 1e-3, "weight_decay": 0.1, "save_steps": 2}
    assert built.lr_scheduler.base_lrs[0] == 1e-3 and built.optimizer.param_groups[0]["weight_decay"] == 0.1
    assert Path("out/checkpoint-4").exists() and not Path("out/checkpoint-3").exists()
    assert any("no record" in entry.reason for entry in report.skipped) != guarded


@slow
def test_a_check_of_a_resume_that_returns_to_the_rate_in_use():
    first()
    resume(learning_rate=1e-5, save_strategy="steps", save_steps=2)
    planned = kit.trainer("out", args={"resume_from_checkpoint": "out/checkpoint-4", "max_steps": 6})
    assert_nothing(trainguard.check(planned, select=[RULE]))


@pytest.mark.quick
def test_a_true_resume_of_an_adapter_in_another_dtype():
    first(lora())
    assert_nothing(resume(lora(kit.model().bfloat16()), max_steps=3)[1])


@slow
def test_a_resumed_run_is_unchanged():
    first()
    plain = kit.trainer("out", args={"learning_rate": 1e-5})
    plain.train(CHECKPOINT)
    expected = kit.outcome(plain)
    assert kit.outcome(resume(learning_rate=1e-5)[0]) == expected


@slow
def test_a_callback_that_sets_the_new_rate():
    class SetRate(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, lr_scheduler, **kwargs):
            lr_scheduler.base_lrs = [args.learning_rate for _ in lr_scheduler.base_lrs]

    first()
    assert_nothing(resume(learning_rate=1e-5, callbacks=[SetRate()])[1])


@slow
def test_the_users_own_optimizer_and_scheduler():
    def run(rate, length, checkpoint):
        net = kit.model()
        optimizer = torch.optim.AdamW([{"params": net.parameters(), "lr": rate}])
        own = optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, length)
        built = kit.trainer("out", net, args={"save_strategy": "steps", "save_steps": 2}, optimizers=own)
        callback = kit.guard(built, select=SELECT)
        built.train(checkpoint)
        return callback.report

    run(2e-3, 4, None)
    assert_nothing(run(2e-3, 4, CHECKPOINT))
    assert {each.evidence["key"] for each in run(1e-4, 8, CHECKPOINT).findings} == {"learning_rate", "scheduler.T_max"}


@slow
def test_another_schedule_is_used_and_another_seed_disturbs_the_epoch():
    first()
    report = resume(lr_scheduler_type="constant", seed=1)[1]
    assert [(each.severity, each.evidence["key"]) for each in report.findings] == [
        ("note", "lr_scheduler_type"),
        ("warning", "seed"),
    ]


@pytest.mark.parametrize("mode", ["live", pytest.param("check", marks=slow)])
def test_other_data(mode):
    first()
    if mode == "live":
        report = resume(data=kit.rows(seed=1))[1]
    else:
        built = kit.trainer("out", data=kit.rows(seed=1), args={"resume_from_checkpoint": CHECKPOINT})
        report = trainguard.check(built, select=[RULE])
    assert kit.loud(report) == [RULE]
    assert messages(report)[0].startswith("The training data is not the data that out/checkpoint-2 was trained on")


@slow
def test_a_repaired_row_and_more_rows_that_are_not_skipped():
    first()
    repaired = kit.rows()
    repaired[11]["input_ids"][3] = 5
    assert kit.only(resume(data=repaired)[1], RULE).severity == "note"
    finding = kit.only(resume(data=kit.rows(24), ignore_data_skip=True)[1], RULE)
    assert finding.severity == "note" and "24 rows instead of 16" in finding.message


@pytest.mark.parametrize("guarded", [True, pytest.param(False, marks=slow)])
def test_a_replaced_state_dict_loses_the_adapter(guarded):
    if not loads_by_state_dict(lora()):
        pytest.skip("this version of PEFT loads an adapter without the model's state_dict")
    built = kit.trainer("out", filtered(), args={"save_strategy": "steps", "save_steps": 2, "max_steps": 2})
    if guarded:
        assert "state_dict is replaced" in kit.only(kit.train(built), "checkpoint-not-resumable").message
    else:
        built.train()
    finding = kit.only(resume(filtered())[1], RULE)
    assert finding.message.startswith("The adapter's weights were not restored")
    assert finding.location.endswith(kit.line_of(filtered, "lambda"))


@slow
def test_an_empty_adapter_file():
    first(lora())
    save_file({}, f"{CHECKPOINT}/adapter_model.safetensors")
    assert "has an empty weights file" in kit.only(resume(lora())[1], RULE).message


@slow
def test_a_checkpoint_with_the_initial_weights():
    first(lora())
    save_file(peft.get_peft_model_state_dict(lora()), f"{CHECKPOINT}/adapter_model.safetensors")
    assert "saved incorrectly or changed later" in kit.only(resume(lora())[1], RULE).message


def test_a_moved_checkpoint_on_another_base_and_with_another_alpha():
    first(lora())
    shutil.copytree(CHECKPOINT, "moved")
    base, scale = messages(resume(lora(other_base(), lora_alpha=32), checkpoint="moved")[1])
    assert base.startswith("Wrong base model") and "lora_alpha is 32" in scale


@slow
def test_the_record_of_an_overwritten_checkpoint_is_not_used():
    first(logging_steps=100)
    for file in Path(".trainguard").glob("*/record-*"):
        record = records.read(file)
        record.time -= 60
        records.write(record, file)
    first(other_base(), guarded=False, logging_steps=100)
    assert_nothing(resume(logging_steps=100)[1])


@slow
@pytest.mark.parametrize("guarded", [True, False])
def test_a_loss_that_jumps_back(guarded):
    data, args = kit.rows(4), {"learning_rate": 1e-2, "lr_scheduler_type": "constant"}
    first(data=data, guarded=guarded, max_steps=40, save_steps=40, **args)
    args |= {"checkpoint": "out/checkpoint-40", "max_steps": 48}
    kit.quiet(resume(data=data, **args)[1], "worse-than-before")
    save_file(kit.model().state_dict(), "out/checkpoint-40/model.safetensors")
    assert "jumped after resuming from step 40" in kit.only(resume(data=data, **args)[1], "worse-than-before").message


@pytest.mark.skipif(peft.__version__.startswith("0.17."), reason="it does not mark an adapter that it has loaded")
def test_a_saved_adapter_on_its_own_base_and_on_another():
    first(lora()).save_model("adapter")

    def loaded(base):
        return peft.PeftModel.from_pretrained(base, "adapter", is_trainable=True)

    assert messages(second_stage(loaded(other_base())))[0].startswith("Wrong base model")
    assert_nothing(second_stage(loaded(kit.model().bfloat16()), kit.rows(seed=1)))


@slow
def test_a_saved_adapter_on_a_quantized_base():
    pytest.importorskip("bitsandbytes")
    wide = {"hidden_size": 64, "intermediate_size": 64}
    kit.model(**wide).save_pretrained("base")
    load = transformers.AutoModelForCausalLM.from_pretrained
    first(lora(load("base"))).save_model("adapter")
    base = load("base", quantization_config=transformers.BitsAndBytesConfig(load_in_4bit=True), device_map="cpu")
    assert_nothing(second_stage(peft.PeftModel.from_pretrained(base, "adapter", is_trainable=True)))


@slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_merged_model_under_a_new_adapter(dtype):
    first(lora(), learning_rate=1e-2).model.merge_and_unload().save_pretrained("out/final")
    assert_nothing(second_stage(lora(transformers.AutoModelForCausalLM.from_pretrained("out/final", dtype=dtype))))


@slow
def test_a_model_that_was_saved_without_merging():
    first(lora(), learning_rate=1e-2).model.unload().save_pretrained("out/final")
    report = second_stage(transformers.AutoModelForCausalLM.from_pretrained("out/final"))
    assert "base model's values" in kit.only(report, RULE).message


def classify(change=lambda net: None, **options):
    net = transformers.AutoModelForSequenceClassification.from_pretrained("out", **options)
    change(net)
    return second_stage(net, kit.topics(classes=2), kit.labelled)


def test_a_head_that_was_not_saved():
    first(kit.classifier(), kit.topics(), kit.labelled, save_strategy="no").save_model()
    assert_nothing(classify())
    kept = {name: each for name, each in load_file("out/model.safetensors").items() if "classifier" not in name}
    save_file(kept, "out/model.safetensors", {"format": "pt"})
    finding = kit.only(classify(), RULE)
    assert (finding.severity, finding.evidence["tensors"]) == ("warning", ["classifier.weight"])


@slow
def test_a_new_head_on_purpose_and_a_model_that_is_initialised_again():
    first(kit.classifier(), kit.topics(), kit.labelled, save_strategy="no").save_model()
    assert_nothing(classify(num_labels=2, ignore_mismatched_sizes=True))
    assert kit.only(classify(lambda net: net.classifier.reset_parameters()), RULE).severity == "note"
    report = classify(lambda net: [torch.nn.init.normal_(each, std=0.02) for each in net.parameters()])
    assert kit.loud(report) == [RULE]


@slow
def test_a_second_run_from_the_same_base_continues_nothing():
    kit.model("bert", transformers.AutoModel).save_pretrained("out/base")
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    first(load("out/base", num_labels=3), kit.topics(), kit.labelled)
    report = second_stage(load("out/base", num_labels=3), kit.topics(), kit.labelled)
    assert report.findings == [] and RULE in [entry.rule for entry in report.not_applicable]


def loop(way, *, resumes, rate=2e-3, data=None):
    """`way` is when the guard is made."""
    with closing(AutoGuard(select=SELECT)) if way == "unedited" else nullcontext() as auto:
        accelerator, net = Accelerator(cpu=True), lora()
        optimizer = torch.optim.AdamW(net.parameters(), lr=rate)
        schedule = transformers.get_linear_schedule_with_warmup(optimizer, 0, 16)
        loader = torch.utils.data.DataLoader(data or kit.rows(), batch_size=4, collate_fn=kit.collate)
        net, optimizer, schedule, loader = accelerator.prepare(net, optimizer, schedule, loader)
        guard = trainguard.LoopGuard(accelerator, net, optimizer, select=SELECT) if way == "before" else None
        if resumes:
            accelerator.load_state("state")
        guard = trainguard.LoopGuard(accelerator, net, optimizer, select=SELECT) if way == "after" else guard
        for batch in guard.watch(loader) if guard else loader:
            accelerator.backward(net(**batch).loss)
            optimizer.step(), schedule.step(), optimizer.zero_grad()
        if not resumes:
            accelerator.save_state("state")
        assert not accelerator._load_model_state_pre_hook
        report = (guard or auto._loop()).report
        if auto:
            auto.end_loop()
    return report


@pytest.mark.parametrize("way", ["before", pytest.param("after", marks=slow), pytest.param("unedited", marks=slow)])
def test_a_loop_that_loads_its_state(way):
    loop(way, resumes=False)
    assert_nothing(loop(way, resumes=True))
    report = loop(way, resumes=True, rate=1e-5, data=kit.rows(seed=1))
    assert kit.loud(report) == [RULE, RULE]
    assert "ignores learning_rate=1e-05: the run uses 0.002" in messages(report)[1]


def plain_loop(kind="plain", *, resumes, rate=2e-3, data=None, saves_at=4):
    net, state = kit.model(), torch.load("state.pt") if resumes else None
    optimizer = (torch.optim.Adagrad if kind == "adagrad" else torch.optim.AdamW)(net.parameters(), lr=rate)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=16) if kind == "cycle" else None
    parts = {"model": net, "optimizer": optimizer} | ({"schedule": schedule} if schedule else {})
    for name in () if state is None else ["model"] if kind == "adagrad" else parts:
        parts[name].load_state_dict(state[name])
    guard = trainguard.LoopGuard(None, net, optimizer, scheduler=schedule, select=SELECT)
    loader = torch.utils.data.DataLoader(data or kit.rows(), batch_size=4, collate_fn=kit.collate)
    for step, batch in enumerate(guard.watch(tqdm(loader, disable=True)), 1):
        if kind == "by hand":
            optimizer.param_groups[0]["lr"] = rate / (step + 4 * resumes)
        net(**batch).loss.backward()
        optimizer.step(), schedule and schedule.step(), optimizer.zero_grad()
        if step == saves_at and not resumes:
            torch.save({name: part.state_dict() for name, part in parts.items()}, "state.pt")
    guard.close()
    return guard.report


@pytest.mark.parametrize("kind", ["cycle", pytest.param("by hand", marks=slow)])
def test_a_loop_whose_schedule_does_not_use_the_optimizers_rate(kind):
    plain_loop(kind, resumes=False)
    assert_nothing(plain_loop(kind, resumes=True))


@slow
def test_a_new_adagrad_has_a_state_and_resumes_nothing():
    plain_loop("adagrad", resumes=False)
    assert plain_loop("adagrad", resumes=True, data=kit.rows(seed=1)).findings == []


@slow
def test_a_plain_loop_that_resumes_from_the_middle_of_an_epoch():
    plain_loop(resumes=False, saves_at=2)
    assert_nothing(plain_loop(resumes=True))
    data, rate = messages(plain_loop(resumes=True, rate=1e-5, data=kit.rows(seed=1)))
    assert data.startswith("The training data is not") and "learning_rate=1e-05" in rate


@slow
def test_a_rate_that_the_loop_lowered_before_it_saved_is_no_warning():
    for resumes in (False, True):
        accelerator, net = Accelerator(cpu=True), kit.model()
        net, optimizer = accelerator.prepare(net, torch.optim.AdamW(net.parameters(), lr=2e-3))
        guard = trainguard.LoopGuard(accelerator, net, optimizer)
        if resumes:
            accelerator.load_state("state")
        for batch in guard.watch(torch.utils.data.DataLoader(kit.rows(), batch_size=4, collate_fn=kit.collate)):
            accelerator.backward(net(**batch).loss)
            optimizer.step(), optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] /= 2
        accelerator.save_state("state")
        guard.close()
    assert RULE not in kit.loud(guard.report)
