"""`verify` runs the saved model and its base on the recorded rows."""

import json
import random
import re
import shutil
from html import escape

import pytest
import torch
import transformers as hf

import trainguard
from tests import kit
from tests.verification import lessons, runs
from tests.verification.lessons import fine_tune, pairs
from trainguard import cli
from trainguard.render.html_report import report_html
from trainguard.render.json_report import report_json
from trainguard.verification.examination import budget, runner
from trainguard.verification.examination.generation import Question, Writer
from trainguard.verification.examination.prompts import find_answers
from trainguard.verification.examination.rows import Row

IGNORED, DEGENERATE = "inputs-ignored", "generation-degenerate"
load = hf.AutoModelForCausalLM.from_pretrained


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return lessons.pretrain(tmp_path_factory.mktemp("base"), kit.model(), lessons.answers_only)


@pytest.fixture(scope="module")
def healthy(tmp_path_factory, base):
    """It learns to open each answer with a word of its own."""
    folder = tmp_path_factory.mktemp("healthy") / "run"
    data, held_out = pairs(96, 0, opening=[7]), pairs(48, 1, opening=[7])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRAINGUARD_REPORT_DIR", str(folder / "_trainguard"))
        return fine_tune(folder, load(base), data, held_out, max_steps=40, learning_rate=1e-2)


def results(report):
    return json.loads(report_json(report))["results"]


def reason(report, rule):
    return next(entry.reason for entry in (*report.skipped, *report.not_applicable) if entry.rule == rule)


@pytest.mark.quick
def test_a_healthy_run_shows_its_gain_and_its_answers(healthy):
    before = kit.random_state()
    report = trainguard.verify(healthy)
    assert kit.random_state() == before
    assert report.findings == []
    assert {IGNORED, DEGENERATE, "no-better-than-baseline", "worse-than-before"} <= set(report.checked)
    found = results(report)
    assert found["trained"] < min(found["base"], found["baseline"]) / 2
    assert found["loss_with_other_input"] > found["loss_with_own_input"] + 1
    assert (found["examined"], found["generated"], found["share_stop"]) == ("32 held-out rows", 16, 1)
    assert sum(each["trained"] == each["wanted"] != each["base"] for each in found["answers"]) >= 8
    first = found["answers"][0]
    assert f"  wanted:  {first['wanted']}\n  base:    {first['base']}\n  trained: {first['trained']}" in repr(report)
    assert escape(first["prompt"]) in report_html(report)
    matches = sum(each["trained"] == each["wanted"] for each in found["answers"])
    assert f"answers: {matches} of 16 match the wanted answer exactly (base model " in repr(report)
    assert "results: the loss fell from " in repr(report)
    assert "did it learn? Yes: it does better than the base model and the baseline on 32 held-out rows\n" in repr(
        report
    )


@pytest.mark.quick
@pytest.mark.parametrize("collator", [lessons.answers_only, lessons.whole])
def test_shuffled_answers(tmp_path, base, collator):
    data, held_out = pairs(96, 0, shuffled=True), pairs(48, 1, shuffled=True)
    report = trainguard.verify(fine_tune(tmp_path, load(base), data, held_out, collator))
    assert kit.only(report, IGNORED).message.startswith("The model ignores its prompt: on 32 held-out rows")
    assert "did it learn? No: " in repr(report)


def test_only_the_training_answers_are_shuffled(tmp_path, base):
    net = runs.lora(load(base), r=8, lora_alpha=32, target_modules="all-linear")
    report = trainguard.verify(fine_tune(tmp_path, net, pairs(96, 0, shuffled=True), pairs(48, 1)))
    assert "do not belong to their prompts" in kit.only(report, IGNORED).message
    assert results(report)["base"] < results(report)["trained"]


def test_without_held_out_rows_the_training_rows_are_used(tmp_path, base):
    report = trainguard.verify(fine_tune(tmp_path, load(base), pairs(320, 0, shuffled=True), None))
    assert "on 16 training rows" in kit.only(report, IGNORED).message


@pytest.mark.slow
def test_memorized_answers(tmp_path, base):
    data, held_out = pairs(16, 0, shuffled=True), pairs(48, 1, shuffled=True)
    report = trainguard.verify(fine_tune(tmp_path, load(base), data, held_out, max_steps=60, learning_rate=1e-2))
    assert "it has memorized those" in kit.only(report, IGNORED).message


@pytest.mark.quick
def test_a_stop_token_that_generation_does_not_heed(healthy, tmp_path):
    copy = shutil.copytree(healthy, tmp_path / "run")
    hf.GenerationConfig(eos_token_id=kit.MASK).save_pretrained(copy)
    message = kit.only(report := trainguard.verify(copy), DEGENERATE).message
    assert message.startswith("The model's answers never stop: 16 of 16")
    assert message.endswith("The wanted answers end in </s>, at which generation does not stop")
    assert "but its generated answers are faulty; see generation-degenerate\n" in repr(report)


def test_plain_text_has_no_input_to_ignore(tmp_path, base):
    report = trainguard.verify(fine_tune(tmp_path, load(base), kit.rows(64), kit.rows(16, seed=1), kit.collate))
    assert IGNORED not in kit.loud(report)
    assert "plain text" in reason(report, IGNORED)


@pytest.mark.slow
@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize(
    ("build", "collator", "noun"),
    [
        (lambda: kit.model("t5", hf.AutoModelForSeq2SeqLM, dropout_rate=0), lessons.translation, "prompt"),
        (lessons.whisper, lessons.speech, "audio"),
    ],
    ids=["t5", "whisper"],
)
def test_encoder_decoder_models(tmp_path, build, collator, noun, shuffled):
    net = type(net := build()).from_pretrained(lessons.pretrain(tmp_path / "base", net, collator, 80))
    data, held_out = pairs(96, 0, shuffled=shuffled), pairs(48, 1, shuffled=shuffled)
    report = trainguard.verify(fine_tune(tmp_path / "run", net, data, held_out, collator, learning_rate=1e-3))
    if shuffled:
        assert f"ignores its {noun}" in kit.only(report, IGNORED).message
    else:
        kit.quiet(report, IGNORED)
        kit.quiet(report, DEGENERATE)
        assert sum(each["trained"] == each["wanted"] for each in results(report)["answers"]) >= 8


@pytest.mark.parametrize("shuffled", [False, True])
def test_an_image_classifier_with_a_new_head(tmp_path, shuffled):
    def images(count, seed):
        labels, generator = [number % 4 for number in range(count)], torch.Generator().manual_seed(seed)
        pixels = [torch.randn(3, 4, 4, generator=generator) / 4 + torch.eye(4)[label] for label in labels]
        if shuffled:
            random.Random(seed).shuffle(labels)
        return [{"pixel_values": x, "labels": label} for x, label in zip(pixels, labels, strict=True)]

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    hf.ViTModel(hf.ViTConfig(**sizes, image_size=4, patch_size=4)).save_pretrained(tmp_path / "base")
    net = hf.ViTForImageClassification.from_pretrained(tmp_path / "base", num_labels=4)
    folder = fine_tune(tmp_path / "run", net, images(320, 0), images(192, 1), hf.default_data_collator)
    report = trainguard.verify(folder)
    assert results(report)["no_base"] == "it has no trained head"
    if shuffled:
        assert "ignores its image" in kit.only(report, IGNORED).message
    else:
        kit.quiet(report, IGNORED)
        assert results(report)["trained"] > 0.9


def test_a_base_that_only_lent_its_config(tmp_path, base):
    torch.manual_seed(1)
    runs.trained(tmp_path, hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(base)))
    assert "did not begin with the weights" in results(runs.clean(tmp_path))["no_base"]


def test_what_does_not_fit_into_the_time_is_skipped(healthy, monkeypatch):
    monkeypatch.setattr(budget, "SECONDS", 0)
    assert "time budget" in reason(runs.clean(healthy), IGNORED)


def with_cost(monkeypatch, seconds):
    """A clock on which each pass of a model takes `seconds(ids)`, and nothing else takes time."""
    now = [0.0]

    def charge(module, args):
        if isinstance(module, torch.nn.Embedding):
            now[0] += seconds(args[0])

    for module in (budget, runner):
        monkeypatch.setattr(module, "monotonic", lambda: now[0])
    monkeypatch.setattr(runner, "MAX_TOKENS", 16)
    return now, torch.nn.modules.module.register_module_forward_pre_hook(charge)


def test_a_slow_model_gets_the_rows_that_the_rules_need(healthy, monkeypatch):
    now, hook = with_cost(monkeypatch, lambda ids: 0.3 * ids.numel())
    with hook:
        report = trainguard.verify(healthy)
    assert int(results(report)["examined"].split()[0]) >= 8
    assert (report.findings, IGNORED in report.checked) == ([], True)
    assert now[0] < 100


def test_answers_that_time_has_cut_short_are_not_judged(healthy, monkeypatch):
    """They all begin with the same word."""
    _, hook = with_cost(monkeypatch, lambda ids: 20 * (len(ids) == 16))
    with hook:
        report = trainguard.verify(healthy)
    assert report.findings == []
    assert "time budget" in reason(report, DEGENERATE)
    assert {each["trained"] for each in results(report)["answers"]} == {"w7..."}


@pytest.mark.slow
def test_multiple_choice_rows_of_different_lengths(tmp_path):
    def choices(rows):
        ids = kit.padded([row for row in rows for _ in range(2)])["input_ids"].view(len(rows), 2, -1)
        return {"input_ids": ids, "attention_mask": (ids != kit.PAD).long(), "labels": ids[:, 0, 0] % 2}

    net = kit.model("bert", hf.AutoModelForMultipleChoice)
    folder = fine_tune(tmp_path, net, kit.rows(16), None, choices, max_steps=8, per_device_train_batch_size=2)
    assert results(trainguard.verify(folder))["examined"] == "16 training rows"


def test_progress_goes_to_standard_error(healthy, monkeypatch, capfd):
    monkeypatch.setattr(budget, "_QUIET_SECONDS", 0)
    assert cli.run(["verify", str(healthy), "--format", "json", "--device", "cpu"]) == 0
    out, err = capfd.readouterr()
    assert json.loads(out)["results"]["device"] == "cpu"
    assert "trainguard: generating answers (" in err and re.search(r"\(([1-9]\d* s so far,|time) limit \d+ s\)", err)


@pytest.mark.parametrize("device", ["nothing", "cuda:99", "meta", ""])
def test_a_bad_device(healthy, device, capfd):
    assert cli.run(["verify", str(healthy), "--device", device]) == 2
    out, err = capfd.readouterr()
    assert (out, len(err.splitlines())) == ("", 1)
    assert f"the device {device!r} cannot be used" in err
    assert trainguard.verify(healthy, device=device).verdict == "incomplete"


@pytest.mark.parametrize(
    ("text", "masked", "answer"),
    [
        ("w5 w60 w6 w9 </s> w5 w8 w6 w7 </s>", (), "w9 </s>"),
        ("w5 w60 w6 w9 </s> w5 w8 w6 w7 </s>", range(8), "w7 </s>"),
        ("w5 w60 w6 w9 </s>", range(2), "w9 </s>"),
        ("w5 w7 w7 w7 w8 w6 w9 w10", (2, 3), "w9 w10"),
        ("w8 w9 w10 w11", range(2), "w10 w11"),
        ("w8 w9 w10 w11", (), None),
    ],
    ids=["whole", "last turn", "trained header", "masked image", "no template", "plain text"],
)
def test_where_the_answer_is(text, masked, answer):
    tokenizer = kit.tokenizer(chat_template=lessons.TEMPLATE)
    ids = tokenizer(text)["input_ids"]
    trained = [place > 0 and place not in masked for place in range(len(ids))]
    (span,) = find_answers([(ids, trained)], tokenizer, {kit.EOS}, ())
    assert (span and tokenizer.decode(ids[slice(*span)])) == answer


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("w8 w9 <mask> w10 w11 w12", "w10 w11 w12"),
        ("w8 w9 <s> w10 w11 w12", None),
        ("w8 w9 </s> <mask> w10 w11 w12", None),
        ("w8 <mask> w9 <mask> w10 w11 w12", None),
    ],
    ids=["separator", "BOS", "after EOS", "repeated"],
)
def test_a_boundary_between_packed_documents_starts_no_answer(text, answer):
    tokenizer = kit.tokenizer()
    ids = tokenizer(text)["input_ids"]
    (span,) = find_answers([(ids, [True] * len(ids))], tokenizer, {kit.EOS}, (kit.BOS, tokenizer.mask_token_id))
    assert (span and tokenizer.decode(ids[slice(*span)])) == answer


def test_a_base_with_random_weights_is_not_taken_for_a_pretrained_one(tmp_path):
    """With tied embeddings it repeats the last token of the prompt, before and after training."""
    net = load(lessons.pretrain(tmp_path / "base", kit.model(tie_word_embeddings=True), lessons.answers_only, steps=0))
    report = trainguard.verify(fine_tune(tmp_path / "run", net, pairs(96, 0), pairs(48, 1), learning_rate=1e-4))
    assert DEGENERATE not in kit.loud(report)
    assert "well below that of random guessing" in reason(report, DEGENERATE)


@pytest.mark.parametrize("has_adapter", [False, True])
def test_the_base_of_an_adapter_is_not_said_to_be_loaded_again(tmp_path, base, has_adapter, monkeypatch, caplog, capfd):
    peft = pytest.importorskip("peft")
    net = peft.get_peft_model(load(base), peft.LoraConfig(task_type="CAUSAL_LM")) if has_adapter else load(base)
    folder = fine_tune(tmp_path / "run", net, pairs(16, 0), None, max_steps=2)
    monkeypatch.setattr(budget, "_QUIET_SECONDS", -1)
    assert cli.run(["verify", str(folder)]) == 0
    said = caplog.text + "".join(capfd.readouterr())
    assert ("switching to the base model" in said, "loading the base model" in said) == (has_adapter, not has_adapter)


def test_a_shown_prompt_keeps_its_special_tokens_once_each():
    row = Row({"input_ids": torch.tensor([[kit.BOS, kit.BOS, 7, 7, kit.EOS, 8]])}, torch.tensor([9]))
    shown = Writer([], "causal", tokenizer := kit.tokenizer()).prompt_text(Question(row, row, [9], True))
    assert shown == tokenizer.decode([kit.BOS, 7, 7, kit.EOS, 8])
