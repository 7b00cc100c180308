"""Every message of the saved family, on hand-built facts."""

import pytest

from tests.checks.judging import assert_quiet, found
from trainguard.checks.saved.facts import Change, Comparison, Inference, OtherStep, Reloaded, Stale

MODEL, INFERENCE = "saved-model-differs", "inference-differs"
BASE = "Qwen/Qwen3-0.6B"
LAYERS = tuple(f"model.layers.{number}.self_attn.q_proj.weight" for number in range(28))
LORA = tuple(f"base_model.model.{name}".replace(".weight", ".lora_A.weight") for name in LAYERS)
HEAD, EMBEDDING = ("score.weight",), "model.embed_tokens.weight"
ROPE = (Change("config.rope_theta", 1000000, 10000),)
SHADOWED = "model.safetensors", "model.safetensors.index.json"
MATCHING = {"distance": 0.0, "tolerance": 0.001, "precision": "float32"}
DIFFERING = MATCHING | {"distance": 0.4}


def model(**fields):
    return Reloaded("out", "model", **fields)


def adapter(**fields):
    return Reloaded("out", "adapter", BASE, **fields)


def compared(**fields):
    return Comparison(**{"tensors": 310, "trained": 310} | fields)


def stale(place, *, origin="step 500 of an earlier run (.trainguard/run-1)", has_ended=True, saved_nearby=False):
    return model(stale=Stale(origin, "2026-03-01 09:12:40", "2026-03-02 14:00:05", has_ended, place, saved_nearby))


def assert_reports(rule, fact, severity, opening, *fragments):
    finding = found(rule, fact)
    assert finding.severity == severity
    assert finding.message.startswith(opening), finding.message
    assert finding.fix[0].isupper() and not finding.fix.endswith(".") and not finding.message.endswith(".")
    assert [each for each in fragments if each not in f"{finding.message} | {finding.fix}"] == [], finding


@pytest.mark.parametrize(
    ("fact", "expected"),
    [
        (model(lacks_config="Qwen3ForCausalLM"), ("The model does not load: config.json is missing",)),
        (model(prefix="_orig_mod."), ("The weights do not load", "remove `_orig_mod.`")),
        (adapter(saved_rows=Change(EMBEDDING, 151936, 151944)), ("The adapter does not fit", "embeddings(151944)")),
        (model(failure="ValueError: hidden_size must be divisible by num_heads"), ("The model does not load: Value",)),
        (model(misshapen=(EMBEDDING,)), ("The model does not load", "different shape")),
        (model(nonfinite=LAYERS), ("Corrupt weights", "28 tensors")),
        (model(unused=LORA), ("The adapter was not merged", "merge_and_unload()")),
        (adapter(unused=LORA), ("The adapter does not load", "model class")),
        (
            adapter(unused=tuple(name.replace("layers", "blocks") for name in LORA), unloaded_adapter=LORA),
            ("The adapter does not load", f"expects keys such as {LORA[0]}"),
        ),
        (
            adapter(unused=tuple(f"base_model.model.{name}" for name in LORA), unloaded_adapter=LORA),
            ("The adapter does not load", "`base_model.model.` is repeated", "get_peft_model is applied twice"),
        ),
        (adapter(unloaded_adapter=LORA), ("Incomplete adapter",)),
        (
            adapter(unsaved_rows=Change(EMBEDDING, 151936, 151944)),
            ("The embeddings of the new tokens were not saved", "save_embedding_layers=True"),
        ),
        (model(unloaded=HEAD), ("Missing weights: the folder lacks score.weight",)),
        (adapter(unloaded=HEAD), ("Missing weights", "modules_to_save=['score']")),
        (adapter(initial_adapter=True), ("The adapter is untrained",)),
        (model(beyond_embedding=Change("model.embed_tokens", 32000, 32002)), ("The embedding is too small",)),
    ],
)
def test_faults_that_loading_reveals(fact, expected):
    assert_reports(MODEL, fact, "error", *expected)


WRONG_BASE = "Wrong base model: 28 frozen tensors differ from those of the run"


@pytest.mark.parametrize(
    ("fact", "expected"),
    [
        (model(unloaded=HEAD, comparison=compared(changed=HEAD)), ("Missing weights",)),
        (model(beside_adapter=True, comparison=compared(second_adapter=True)), ("A stray adapter changes the model",)),
        (model(comparison=compared(not_merged_into=LAYERS)), ("The adapter is lost",)),
        (
            model(comparison=compared(changed=("lm_head.weight",), tied=("lm_head.weight", EMBEDDING))),
            ("Loading overwrites a trained layer", "tie_word_embeddings"),
        ),
        (
            model(comparison=compared(reshaped=tuple(Change(name, [2048, 1024], [2048, 2048]) for name in LAYERS))),
            ("Not the trained model", "27 more shapes differ"),
        ),
        (model(comparison=compared(absent=LAYERS, other_names=True)), ("Not the trained model: the folder lacks",)),
        (model(comparison=compared(absent=HEAD)), ("Trained weights are missing: the loaded model lacks",)),
        (model(comparison=compared(absent=HEAD, part="bert")), ("Trained weights are missing", "only `bert`")),
        (adapter(comparison=compared(changed=HEAD, outside_adapter=HEAD)), ("Trained weights were not saved",)),
        (model(comparison=compared(changed=LAYERS)), ("Not the trained weights: 28 of 310",)),
        (model(holds_step=750, comparison=compared(changed=LAYERS)), ("The checkpoint has the weights of step 750",)),
        (model(shadowed=SHADOWED, comparison=compared(changed=LAYERS)), ("Not the trained", "ignores the newer")),
        (adapter(comparison=compared(changed_frozen=LAYERS)), (WRONG_BASE, f"Restore the version of {BASE!r}")),
        (
            adapter(comparison=compared(changed_frozen=LAYERS, trained_base=f"{BASE}-Base")),
            (WRONG_BASE, f"Set base_model_name_or_path in adapter_config.json to {BASE}-Base"),
        ),
        (
            model(comparison=compared(changed_frozen=LAYERS, other_base=True, mismerged=LAYERS, trained_base=BASE)),
            (WRONG_BASE, f"into {BASE}"),
        ),
        (model(comparison=compared(mismerged=LAYERS, merged_layers=56)), ("Wrong merge: 28 of 56",)),
        (model(comparison=compared(changed_frozen=(EMBEDDING,))), ("Frozen weights have changed", EMBEDDING)),
        (model(comparison=compared(settings=ROPE, **DIFFERING)), ("Wrong config: config.rope_theta was 1000000",)),
        (model(comparison=compared(failure="IndexError: index out of range in self")), ("The loaded model fails",)),
        (model(comparison=compared(own_code="train.py:31", **DIFFERING)), ("The outputs differ", "train.py:31")),
        (model(comparison=compared(merged=True, **DIFFERING)), ("Wrong merge: the outputs differ",)),
        (model(comparison=compared(**DIFFERING)), ("The outputs differ", "although the sampled weights")),
    ],
)
def test_faults_that_the_record_reveals(fact, expected):
    assert_reports(MODEL, fact, "error", *expected)


@pytest.mark.parametrize(
    ("fact", "expected"),
    [
        (stale("output folder"), ("error", "Stale weights: they are from step 500", "trainer.save_model()")),
        (stale("inside", origin=None, has_ended=False), ("error", "Stale weights: they are older", "has not ended")),
        (stale("inside", saved_nearby=True), ("note", "Stale weights")),
        (stale("checkpoint", saved_nearby=True), ("warning", "Stale weights")),
        (stale("elsewhere"), ("warning", "Stale weights")),
        (model(other_step=OtherStep(250, 500, True)), ("note", "Not the final model: this is step 250, not step 500")),
        (model(other_step=OtherStep(None, None, False)), ("warning", "Not the final model: this is an earlier step")),
        (model(shadowed=SHADOWED), ("warning", "Old weights hide newer ones", "move model.safetensors out")),
        (model(other_step=OtherStep(250, 500, True), shadowed=SHADOWED), ("warning", "Not the final", "Old weights")),
        (model(unused=("v_head.weight",)), ("note", "Some saved weights are not loaded")),
        (model(comparison=compared(renamed=LAYERS)), ("note", "Renamed weights")),
        (model(comparison=compared(settings=ROPE)), ("note", "The config has changed", "No outputs were compared")),
        (model(comparison=compared(settings=ROPE, **MATCHING)), ("note", "The config has changed", "still match")),
    ],
)
def test_a_model_that_loads_but_may_not_be_the_expected_one(fact, expected):
    assert_reports(MODEL, fact, *expected)


def test_the_tolerance_of_the_outputs():
    assert_quiet(MODEL, model(comparison=compared(**MATCHING | {"distance": 0.001})))
    finding = found(MODEL, model(comparison=compared(**MATCHING | {"distance": 0.0011})))
    assert finding.evidence == {"distance": 0.0011, "tolerance": 0.001}


def test_healthy_folders():
    assert_quiet(MODEL, model())
    assert_quiet(MODEL, model(comparison=compared(changed_frozen=("pooler.dense.weight",), **MATCHING)))
    assert_quiet(MODEL, model(comparison=compared(settings=(Change("config.pad_token_id", 0, None),), **MATCHING)))
    assert_quiet(INFERENCE, Inference("out", stand_in=BASE, stops=(2,)))


DIFFERS = "The saved tokenizer differs from training"
NO_STOP = "Generation will not stop after an answer"
PROMPT = "<|im_start|>user\nQuestion<|im_end|>\n"


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"failure": "the vocabulary is missing"}, ("error", "The saved tokenizer does not work")),
        ({"lost": ("tokenizer",)}, ("error", "The folder has no tokenizer, although Trainer saved one")),
        ({"lost": ("processor",)}, ("error", "The folder has no processor, although Trainer saved one")),
        ({"unsaved": ("tokenizer",), "stand_in": BASE}, ("note", "The folder has no tokenizer", BASE)),
        ({"unsaved": ("processor",)}, ("note", "The folder has no processor")),
        ({"template": Change("chat_template", PROMPT, None)}, ("warning", DIFFERS, "no chat template")),
        ({"template": Change("chat_template", PROMPT, "[INST] Question [/INST]")}, ("warning", DIFFERS, "'[INST]")),
        ({"broken_template": "unexpected end of template"}, ("warning", "The saved tokenizer is broken", "Jinja")),
        ({"special": (Change("eos_token_id", 2, 0),)}, ("warning", DIFFERS, "eos_token_id is 0, but the run had 2")),
        ({"ids": Change("Hello", [1, 15043], [15043])}, ("warning", DIFFERS, "encoded as [15043] instead of [1, ")),
        (
            {"vocabulary": Change("the id of <tool>", 151669, None), "stand_in": BASE},
            ("warning", "The tokenizer was changed and not saved", "the id of <tool> is missing, but was 151669"),
        ),
        ({"processor": (Change("do_resize", True, False),)}, ("warning", "The saved processor differs from training")),
        (
            {"ends": ((2, "<|im_end|>"),), "ends_trained": True, "stops": (0,)},
            ("warning", NO_STOP, "trained to end in <|im_end|> (2)", "Set eos_token_id to [2, 0]"),
        ),
        ({"ends": ((2, ""),)}, ("warning", NO_STOP, "chat template ends an answer with token 2", "has no stop token")),
    ],
)
def test_inference_differs(fields, expected):
    assert_reports(INFERENCE, Inference("out", **fields), *expected)
