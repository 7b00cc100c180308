"""inputs-not-as-trained and inference-setup-wrong, on real runs and calls."""

import gc
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image

import trainguard
from tests import kit
from tests.checks.inference import runs
from tests.checks.inference.runs import INPUTS, SETUP, assert_quiet, causal, chat, generate, only, program
from trainguard.checks.inference.readers.tokenizers import difference


@pytest.fixture(scope="module", autouse=True)
def _runs():
    runs.chat_model("chat")
    runs.classifier("sentiment")


def asked(prompt, folder="chat", **options):
    with program() as outcome:
        tok = hf.AutoTokenizer.from_pretrained(folder)
        generate(causal(folder), tok, [prompt(tok)], **options)
    return outcome.report


def more_turns(tok):
    earlier = [runs.SYSTEM, {"role": "user", "content": "w30"}, {"role": "assistant", "content": "w31"}]
    return chat(tok, "w20", system=earlier)


@pytest.mark.parametrize(
    "prompt",
    [
        pytest.param(lambda tok: chat(tok, "w20 w21"), marks=pytest.mark.quick),
        lambda tok: chat(tok, "kind : " * 9),
        lambda tok: chat(tok, "w20") + " w40 w41",
        more_turns,
    ],
)
def test_prompts_in_the_training_format_are_quiet(prompt):
    assert_quiet(asked(prompt))


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        pytest.param(lambda tok: "<s> w20 w21", "lacks the chat template that", marks=pytest.mark.quick),
        (lambda tok: chat(tok, "w20", system=()), "lacks the system turn"),
        (lambda tok: chat(tok, "w20", opens=False), "lacks the chat template's generation prompt"),
        (lambda tok: chat(tok, "w20 w21").rpartition(" w21")[0], "The prompt is truncated"),
        (lambda tok: "<s> " + chat(tok, "w20"), "second BOS token"),
        (lambda tok: chat(tok, "w20").removeprefix("<s>"), "lacks the special token <s>"),
        (lambda tok: chat(tok, "w20") + " </s>", "ends with the EOS token </s>"),
    ],
)
def test_prompts_in_another_format(prompt, words):
    first, *sides = only(asked(prompt), INPUTS).message.splitlines()
    assert words in first
    assert sorted(line[:5] for line in sides) == ["     ", "here:", "train"]


def test_a_template_that_training_did_not_use():
    runs.chat_model("plain", prompt=lambda tok, text: f"<s> {text} label :")
    assert_quiet(asked(lambda tok: "<s> w20 label :", "plain"))
    assert "trained without it" in only(asked(lambda tok: chat(tok, "w20"), "plain"), INPUTS).message
    assert only(asked(lambda tok: "<s> w20", "plain"), INPUTS).fix == "End it with 'label :'"


def test_another_tokenizer_counts_only_if_the_program_has_no_fitting_one():
    for has_fitting in (False, True):
        with program() as outcome:
            fitting = hf.AutoTokenizer.from_pretrained("chat") if has_fitting else None
            other = runs.tokenizer(reverse=True, chat_template=runs.TEMPLATE)
            generate(causal("chat"), fitting or other)
        assert [each.message[:15] for each in outcome.report.findings] == ([] if has_fitting else ["Wrong tokenizer"])
        assert INPUTS in outcome.report.checked


def test_a_tokenizer_that_is_gone_by_the_first_call():
    with program() as outcome:
        inputs = runs.tokenizer(reverse=True)("w20 w21", return_tensors="pt")
        gc.collect()
        causal("chat")(**inputs)
    assert only(outcome.report, INPUTS).message.startswith("Wrong tokenizer")


def test_watch_without_a_tokenizer_reads_the_saved_one():
    watched = trainguard.watch(model := causal("chat"))
    for _ in range(4):
        generate(model, runs.tokenizer(), ["<s> w20"])
    assert "lacks the chat template" in only(watched.report, INPUTS).message


def test_a_task_prefix():
    tok = runs.tokenizer("$A </s>")
    rows = [tok(f"label : {text}", text_target=text) for text in runs.sentences()]
    runs.train("t5", kit.model("t5", hf.AutoModelForSeq2SeqLM), rows, hf.DataCollatorForSeq2Seq(tok), tok)
    reports = []
    for text in ("label : w20 w21", "w20 w21"):
        with program() as outcome:
            tok = hf.AutoTokenizer.from_pretrained("t5")
            hf.AutoModelForSeq2SeqLM.from_pretrained("t5").generate(**tok(text, return_tensors="pt"), max_new_tokens=9)
        reports.append(outcome.report)
    assert_quiet(reports[0])
    assert only(reports[1], INPUTS).message.startswith("The prompt lacks the task prefix")


def test_the_scale_of_images():
    processor, rng = hf.ViTImageProcessor(size={"height": 16, "width": 16}), np.random.default_rng(0)

    def pixels(low=0, high=256, **options):
        image = Image.fromarray(rng.integers(low, high, (16, 16, 3), dtype=np.uint8))
        return processor(image, return_tensors="pt", **options)["pixel_values"]

    config = hf.ViTConfig(
        image_size=16, patch_size=8, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    rows = [{"pixel_values": pixels()[0], "labels": i % 2} for i in range(16)]
    runs.train("vit", hf.ViTForImageClassification(config), rows, hf.default_data_collator, processor)

    def report(images):
        with program() as outcome:
            hf.ViTForImageClassification.from_pretrained("vit")(images)
        return outcome.report

    for right in (pixels(), pixels(130), pixels(0, 40), pixels(200, 201), torch.randn(4, 3, 16, 16)):
        assert_quiet(report(right))
    for options in ({"do_normalize": False}, {"do_rescale": False}, {"image_std": [0.25] * 3}):
        assert "'pixel_values' is on another scale" in only(report(pixels(**options)), INPUTS).message
    assert "2 times as far apart" in only(report(pixels(image_std=[0.25] * 3)), INPUTS).message


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        pytest.param(
            lambda tok: {"input_ids": tok(["w20", "w20 w21 w22"], padding=True, return_tensors="pt").input_ids},
            "no attention_mask",
            marks=kit.needs_transformers_5,
        ),
        pytest.param(
            lambda tok: {"input_ids": tok(["w20", "w20 w21"], padding=True, return_tensors="pt").input_ids},
            "no attention_mask",
            marks=kit.needs_transformers_5,
        ),
        (lambda tok: tok("w20", add_special_tokens=False, return_tensors="pt"), "lacks the special token <s>"),
        (lambda tok: tok("w20 " * 40, return_tensors="pt"), "42 tokens, and the position embedding has 32"),
        (lambda tok: {"input_ids": torch.tensor([[1, 64, 2]])}, "Token id 64 is out of range"),
    ],
)
def test_inputs_of_an_encoder(inputs, words):
    with program() as outcome, suppress(IndexError, RuntimeError):
        tok = hf.AutoTokenizer.from_pretrained("sentiment")
        hf.AutoModelForSequenceClassification.from_pretrained("sentiment")(**inputs(tok))
    assert words in only(outcome.report, INPUTS).message


@kit.needs_transformers_5
@pytest.mark.parametrize("method", ["evaluate", "predict"])
def test_a_trainer_that_only_evaluates(tmp_path, method):
    reports = []
    for source in ("sentiment", "bert"):
        with program(select=["inference"]) as outcome:
            tok = hf.AutoTokenizer.from_pretrained("sentiment")
            model = hf.AutoModelForSequenceClassification.from_pretrained(source)
            built = kit.trainer(tmp_path, model, [], hf.DataCollatorWithPadding(tok))
            getattr(built, method)([{**tok(text), "labels": 0} for text in runs.sentences(24)])
        reports.append(outcome.report)
    assert_quiet(reports[0])
    assert "is random" in only(reports[1], runs.MODEL).message


@pytest.mark.quick
def test_right_padding_matters_only_where_a_batch_is_continued():
    def report(call):
        with program() as outcome:
            tok = hf.AutoTokenizer.from_pretrained("chat")
            call(causal("chat"), runs.encoded(tok, [chat(tok, "w20"), chat(tok, "w20 w21")], padding_side="right"))
        return outcome.report

    def loop(model, inputs):
        token = model(**inputs).logits[:, -1:].argmax(-1)
        model(torch.cat([inputs.input_ids, token], 1), torch.cat([inputs.attention_mask, token * 0 + 1], 1))

    assert_quiet(report(lambda model, inputs: [model(**inputs), model(**inputs)]))
    for call in (lambda model, inputs: model.generate(**inputs, max_new_tokens=12), loop):
        assert "padded on the right, so 1 of 2" in only(report(call), SETUP).message


def test_dropout():
    def report(prepare):
        with program() as outcome:
            tok = hf.AutoTokenizer.from_pretrained("sentiment")
            prepare(model := hf.AutoModelForSequenceClassification.from_pretrained("sentiment"))
            model(**tok("w20", return_tensors="pt"))
        return outcome.report

    assert "training mode" in only(report(lambda model: model.train()), SETUP).message
    assert_quiet(report(lambda model: model.dropout.train()))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"eos_token_id": kit.EOS}, "trained to end in <end> (8), but generate stops only at </s> (2)"),
        ({"max_new_tokens": 3, "suppress_tokens": [kit.EOS, runs.END]}, "allows 3 new tokens"),
        ({"max_new_tokens": None, "max_length": 14, "suppress_tokens": [kit.EOS, runs.END]}, "includes the prompt"),
        ({"max_new_tokens": 1}, None),
        ({"do_sample": True}, None),
        ({"eos_token_id": kit.EOS, "stopping_criteria": hf.StoppingCriteriaList([hf.MaxTimeCriteria(60)])}, None),
    ],
)
def test_where_generation_stops(options, words):
    report = asked(lambda tok: chat(tok, "w20"), **options)
    if words is None:
        assert_quiet(report)
    else:
        assert words in only(report, SETUP).message


def test_a_pipeline_that_reads_later_word_pieces():
    tok, names = runs.tokenizer("<s> $A </s>"), dict(enumerate(["O", "B-X"]))
    encoded = [tok(f"{text}s {text}") for text in runs.sentences()]
    rows = [{**row, "labels": [1 if token > 15 else -100 for token in row.input_ids]} for row in encoded]
    model = hf.AutoModelForTokenClassification.from_pretrained(runs.encoder_base(), id2label=names)
    runs.train("tagger", model, rows, hf.DataCollatorForTokenClassification(tok), tok)
    reports = []
    for strategy, text in (("first", "w20s"), ("simple", "w20"), ("simple", "w20s")):
        with program() as outcome:
            hf.pipeline("token-classification", "tagger", device="cpu")(text, aggregation_strategy=strategy)
        reports.append(outcome.report)
    assert_quiet(reports[0])
    assert_quiet(reports[1])
    assert only(reports[2], SETUP).message.endswith("w20 is B-X, ##s is B-X")


def test_the_whole_generation_prompt_is_shown_when_the_prompts_were_trained_too():
    tok = runs.tokenizer(chat_template=runs.TEMPLATE.replace(" <bot>{%", " <bot> label :{%"))
    pairs = zip(runs.sentences(), runs.sentences(seed=1, length=7), strict=True)
    rows = [tok.encode(f"{chat(tok, text)} {answer} <end>", add_special_tokens=False) for text, answer in pairs]
    rows = [{"input_ids": ids, "labels": ids} for ids in rows]
    runs.train("whole", causal("base"), rows, hf.DataCollatorForSeq2Seq(tok), tok)
    found = only(asked(lambda tok: chat(tok, "w20", opens=False), "whole"), INPUTS)
    assert found.message.splitlines()[1].endswith("<bot> label :")
    assert_quiet(asked(lambda tok: chat(tok, "w20"), "whole"), [INPUTS])


@pytest.mark.parametrize("around", [([], []), ([kit.BOS], [kit.EOS])])
@pytest.mark.parametrize("text", ["w5 w6 w7", "<s> w5 w6 w7 </s>"])
def test_the_ids_shown_for_another_tokenizer_lack_the_special_tokens_that_were_added(around, text):
    ids = [9 if token == 6 else token for token in kit.tokenizer().encode(text, add_special_tokens=False)]
    change = difference(kit.tokenizer(), SimpleNamespace(texts=[text], ids=[[*around[0], *ids, *around[1]]]))
    assert (change.trained, change.now) == (ids[ids.index(9) :], [6, *ids[ids.index(9) + 1 :]])
