from dataclasses import replace

import pytest

from tests.checks.judging import assert_quiet, found, judge
from trainguard.checks.inference.facts import (
    Change,
    FailedLoad,
    Generated,
    Media,
    MissingFiles,
    Mode,
    ModelInUse,
    PromptFormat,
    Prompts,
    Scale,
)

MODEL, INPUTS, SETUP = "model-not-as-trained", "inputs-not-as-trained", "inference-setup-wrong"
TRAINED = ModelInUse("Llama", "a.py:1", "trained", "out", distance=0.0005, tolerance=0.001)
OPEN = "<|end|>\n<|start|>assistant\n"
CHAT = PromptFormat(
    start="<|start|>system\nToday is 26 Jul 2024.\nBe brief.<|end|>\n<|start|>user\nWhat is the",
    end=f" called?{OPEN}<think>\n\n</think>\n\n",
    has_answers=True,
    tags=("<|start|>", "<|end|>", "<think>", "</think>"),
    closing=("<|end|>",),
    chat_end=OPEN,
)
ALPACA = PromptFormat(
    "<s>### Instruction:\nName a", ".\n\n### Response:\n", (), True, ("<s>", "</s>"), ("</s>",), "<s>"
)


def prompts(trained, *texts, kind="decoder", generates=True):
    return Prompts("a.py:1", texts, kind, generates, trained)


def test_outputs_are_judged_by_the_tolerance():
    assert_quiet(MODEL, TRAINED)
    assert "differ by 0.2% of their size" in found(MODEL, replace(TRAINED, distance=0.002)).message
    quantised = replace(TRAINED, distance=0.6, tolerance=0.5, is_quantised=True)
    assert found(MODEL, quantised).message.startswith("Quantization has changed the model's answers")


@pytest.mark.parametrize(
    ("steps", "losses", "is_named", "expected"),
    [
        ((10, 100), (0.5, 0.6), False, []),
        ((10, 100), (0.7, 0.6), True, ["note"]),
        ((10, 100), (0.04, 0.01), True, ["note"]),
        ((90, 100), (1.3, 0.6), True, ["warning"]),
        ((90, 100), (0.7, 0.6), False, ["warning"]),
        ((25, 100), None, True, ["warning"]),
        ((26, 100), None, True, ["note"]),
    ],
)
def test_an_earlier_checkpoint(steps, losses, is_named, expected):
    report = judge(MODEL, replace(TRAINED, steps=steps, losses=losses, is_named_checkpoint=is_named))
    assert [each.severity for each in report.findings] == expected and MODEL in report.checked


def test_a_model_without_a_run_is_not_checked():
    assert MODEL not in judge(MODEL, ModelInUse("Llama", "a.py:1")).checked


@pytest.mark.parametrize(
    ("fact", "fix"),
    [
        (FailedLoad("a.py:1", "out", (Change("embed", [66, 8], [64, 8]),), True), "resize_token_embeddings(66)"),
        (FailedLoad("a.py:1", "out", (Change("q.lora_A.weight", [16, 8], [4, 8]),)), "the same r"),
        (FailedLoad("a.py:1", saved_has_adapter=True), "get_peft_model"),
        (FailedLoad("a.py:1", unexpected=("epoch", "model")), "the state dict itself"),
        (MissingFiles("a.py:1", "out", "weights", elsewhere="out/checkpoint-9"), "Load from 'out/checkpoint-9'"),
        (MissingFiles("a.py:1", "out", "weights", ("best.pt",)), "load_state_dict"),
    ],
)
def test_the_fix_of_a_failed_load(fact, fix):
    assert fix in found(MODEL, fact).fix


@pytest.mark.parametrize(
    ("trained", "text"),
    [
        (CHAT, f"<|start|>system\nToday is 2 Jan 2027.\nBe brief.<|end|>\n<|start|>user\nWhere am I{OPEN}"),
        (replace(CHAT, start="<|start|>user\n"), f"<|start|>system\nBe kind<|end|>\n<|start|>user\nHi{OPEN}Sure,"),
        (ALPACA, "<s>### Instruction:\nWhy?\n### Response:"),
        (ALPACA, "<s>### Instruction:\nA\n### Response:\nB</s>### Instruction:\nC\n### Response:\n"),
        (PromptFormat("<s>", tags=("<s>",), bos="<s>", rows=("<s>Once",), chat_end=OPEN), f"<s>Hi{OPEN}"),
    ],
)
def test_content_dates_and_further_turns_are_not_format(trained, text):
    assert_quiet(INPUTS, prompts(trained, text))


def test_a_finding_shows_both_sides_and_marks_the_difference():
    finding = found(INPUTS, prompts(ALPACA, "<s>Why?\n### Response:"))
    assert finding.message.splitlines()[1:] == [
        r"training: <s>### Instruction:\nName a",
        r"             ^^^^^^^^^^^^^^^^",
        r"here:     <s>Why?\n### Response:",
    ]
    assert finding.fix == r"Start each prompt with '### Instruction:\n'"


def test_most_prompts_must_differ_and_only_generation_needs_the_end():
    right, cut = "<s>### Instruction:\nWhy?\n### Response:", "<s>### Instruction:\nWhy?"
    assert_quiet(INPUTS, prompts(ALPACA, right, cut))
    assert_quiet(INPUTS, prompts(ALPACA, cut, generates=False))
    assert found(INPUTS, prompts(ALPACA, right, cut, cut)).fix == r"End it with '### Response:\n'"


@pytest.mark.parametrize(
    ("trained", "now", "is_image", "differs"),
    [
        (Scale(-1, 1, 0, 0.5, 0.0078), Scale(0.2, 1, 0.6, 0.2, 0.0078), True, False),
        (Scale(-1, 1, 0, 0.5, 0.0078), Scale(-1, 1, 0, 0.5, 0.0086), True, True),
        (Scale(-1, 1, 0, 0.5), Scale(0, 1, 0.5, 0.2), True, True),
        (Scale(-1, 1, 0, 0.5), Scale(-1.2, 1.4, 0.5, 0.2), True, False),
        (Scale(0, 1, 0.5, 0.2), Scale(-1, 1, 0, 0.5), True, True),
        (Scale(-4, 4, 0, 1), Scale(-0.3, 0.3, 0, 0.1), False, True),
        (Scale(-0.5, 0.5, 0, 0.1), Scale(-0.05, 0.05, 0, 0.01), False, False),
        (Scale(-0.5, 0.5, 0, 0.1), Scale(-9000, 9000, 0, 3000), False, True),
    ],
)
def test_the_scale_of_pixels_and_audio(trained, now, is_image, differs):
    report = judge(INPUTS, Media("a.py:1", "values", is_image, trained, now, lowest_floor=trained.low))
    assert (len(report.findings), INPUTS in report.checked) == (differs, True)


@pytest.mark.parametrize(
    ("new", "limit", "was_cut", "warns"),
    [
        (19, "max_new_tokens", True, True),
        (20, "max_new_tokens", True, False),
        (35, "default", True, True),
        (5, "default", False, False),
    ],
)
def test_a_length_limit(new, limit, was_cut, warns):
    report = judge(SETUP, Generated("a.py:1", (((2, "</s>"),),), ((2, "</s>"),), new, was_cut, (20, 30, 40), limit))
    assert (len(report.findings), SETUP in report.checked) == (warns, True)


def test_a_fault_is_reported_once_for_all_calls():
    assert found(SETUP, Mode("a.py:1", ("dropout",)), Mode("a.py:2", ("dropout",))).count == 1


def test_the_carets_under_a_missing_generation_prompt_leave_out_what_both_prompts_have():
    finding = found(INPUTS, prompts(replace(CHAT, start="<|start|>user\n"), "<|start|>user\nHi<|end|>\n"))
    _, trained, carets, _ = finding.message.splitlines()
    assert trained[carets.index("^") : len(carets)] == "<|start|>assistant"


@pytest.mark.parametrize("marker", ["<review>", "[SUM]"])
def test_a_marker_before_the_content_is_format(marker):
    trained = PromptFormat(f"[CLS] {marker} the", tags=("[CLS]",))
    finding = found(INPUTS, prompts(trained, "[CLS] the film was good", kind="encoder", generates=False))
    assert finding.fix == f"Start each prompt with '{marker} '"
    assert_quiet(INPUTS, prompts(trained, f"[CLS] {marker} I liked it", kind="encoder", generates=False))
