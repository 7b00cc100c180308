"""`saved-model-differs` for whole models and plain weights."""

import json
import shutil

import pytest
import torch
import transformers as hf

import trainguard
from tests import kit
from tests.verification import runs
from tests.verification.runs import MODEL, clean, failed, named, rewrite

RESULTS = {"no-better-than-baseline", "worse-than-before", "generation-degenerate"}
DOWN = "model.layers.0.mlp.down_proj.weight"


def configure(folder, **values):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | values))


def test_a_saved_model_is_the_trained_one_and_nothing_is_written(saved):
    def files():
        return {path: path.stat().st_mtime_ns for path in saved.parent.rglob("*")}

    before = files(), kit.random_state()
    report = clean(saved)
    assert (files(), kit.random_state()) == before
    assert "record-final.safetensors (step 4" in repr(report)
    assert "checked 21 tensors, the tokenizer and the outputs on 2 rows" in repr(report)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_and_shards_are_no_difference(saved, dtype):
    net = hf.AutoModelForCausalLM.from_pretrained(saved).to(dtype)
    net.save_pretrained(saved / "small", max_shard_size="4KB")
    kit.tokenizer().save_pretrained(saved / "small")
    assert "16-bit" in clean(saved / "small")._summary["outputs"]


def test_a_run_under_autocast(tmp_path):
    runs.trained(tmp_path, args={"bf16": True})
    assert "16-bit" in clean(tmp_path)._summary["outputs"]


def test_untrained_weights(saved):
    kit.model().save_pretrained(saved)
    assert "21 of 21 trained tensors differ" in named(saved)


@pytest.mark.parametrize("with_record", [True, False])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (runs.prefixed("_orig_mod."), "names contain `_orig_mod.`"),
        (runs.prefixed("module."), "names contain `module.`"),
        (lambda tensors: {k: v for k, v in tensors.items() if k != DOWN}, f"lacks {DOWN}"),
        (lambda tensors: tensors | {DOWN: tensors[DOWN].index_fill(0, torch.tensor(3), torch.inf)}, "infinite values"),
        (lambda tensors: tensors | {DOWN: tensors[DOWN][:5]}, f"different shape for {DOWN}"),
    ],
    ids=["compiled", "parallel", "missing", "infinite", "cut"],
)
def test_faults_of_the_file(saved, change, words, with_record):
    rewrite(saved / "model.safetensors", change)
    if not with_record:
        shutil.rmtree(saved / "_trainguard")
        (saved / "training_args.bin").unlink()
    assert words in named(saved)


def test_a_config_that_changes_the_outputs(saved):
    configure(saved, rms_norm_eps=0.5)
    report = failed(saved)
    assert kit.only(report, MODEL).message == "Wrong config: config.rms_norm_eps was 1e-06 in the run and is now 0.5"
    assert report._summary["outputs"].startswith("differ from the trained model's (relative difference")


def test_a_hook_that_is_not_saved(tmp_path):
    net = kit.model()
    net.lm_head.register_forward_hook(lambda module, args, output: output * 3)
    runs.trained(tmp_path, net)
    assert "test_models.py" in named(tmp_path)


def test_a_tie_that_replaces_a_trained_head(saved):
    configure(saved, tie_word_embeddings=True)
    rewrite(saved / "model.safetensors", lambda tensors: {k: v for k, v in tensors.items() if k != "lm_head.weight"})
    assert "lm_head.weight was trained separately from model.embed_tokens.weight" in named(saved)


def test_a_head_for_training_alone_is_a_note(tmp_path):
    (net := kit.model()).hint = torch.nn.Linear(16, 2, bias=False)
    runs.trained(tmp_path, net)
    assert "does not use hint.weight" in kit.only(clean(tmp_path), MODEL).message


def test_a_trainer_that_generates_its_rows(tmp_path):
    from tests.recipes.tiny import RECIPES

    kit.train(built := RECIPES["grpo"](tmp_path), ignore=runs.OTHER_RULES)
    built.save_model()
    clean(tmp_path)


def test_a_padding_row_that_loading_clears(tmp_path):
    runs.trained(tmp_path, kit.model(tie_word_embeddings=True))
    name = "model.embed_tokens.weight"
    rewrite(
        tmp_path / "model.safetensors", lambda x: x | {name: x[name].index_fill(0, torch.tensor(kit.PAD), 0).half()}
    )
    clean(tmp_path)


def test_without_a_record(tmp_path):
    runs.base(tmp_path)
    assert "none was found" in clean(tmp_path, outputs=False)._summary["record"]
    rewrite(tmp_path / "model.safetensors", lambda tensors: tensors | {"value_head.weight": torch.ones(3)})
    assert "value_head.weight" in kit.only(clean(tmp_path, outputs=False), MODEL).message
    (tokenizer := kit.tokenizer()).add_tokens(["new"])
    tokenizer.save_pretrained(tmp_path)
    assert "the tokenizer has 65 ids, but model.embed_tokens has only 64 rows" in named(tmp_path)


def test_other_kinds_of_model(tmp_path):
    runs.trained(tmp_path / "tied", kit.model("gpt2"))
    clean(tmp_path / "tied")
    runs.trained(tmp_path / "t5", kit.model("t5", hf.AutoModelForSeq2SeqLM))
    clean(tmp_path / "t5")
    net = kit.model("bert", hf.AutoModelForSequenceClassification, num_labels=3)
    built = runs.trained(tmp_path / "bert", net, runs.classified(), collator=runs.with_classes)
    clean(tmp_path / "bert")
    built.model.bert.save_pretrained(tmp_path / "bert" / "encoder")
    kit.tokenizer().save_pretrained(tmp_path / "bert" / "encoder")
    assert "has only `bert` of the run's model, and lacks 2 tensors (classifier" in named(tmp_path / "bert" / "encoder")


def test_images(tmp_path):
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    data = [{"pixel_values": torch.randn(3, 16, 16), "labels": number % 2} for number in range(16)]
    kit.train(built := kit.trainer(tmp_path, hf.ResNetForImageClassification(config), data, None))
    built.save_model()
    assert clean(tmp_path, [MODEL]).coverage.rows == 1


def test_a_custom_module_is_compared_from_the_file(tmp_path):
    runs.trained(tmp_path, kit.PlainLM())
    report = clean(tmp_path, outputs=False)
    assert "not a PreTrainedModel" in next(entry.reason for entry in report.skipped if entry.rule == "outputs")
    file = tmp_path / "model.safetensors"
    sound = file.read_bytes()
    for change, words in [
        (lambda tensors: tensors | {"head.bias": tensors["head.bias"] + 1}, "1 of 8 trained tensors"),
        (lambda tensors: {k: v for k, v in tensors.items() if k != "head.bias"}, "the loaded model lacks head.bias"),
        (runs.prefixed("module."), "`module.`"),
    ]:
        file.write_bytes(sound)
        rewrite(file, change)
        assert words in named(tmp_path)


def test_a_student_saved_apart_from_its_teacher(tmp_path):
    class Pair(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.teacher, self.student = kit.model().requires_grad_(False), kit.model()

        def forward(self, input_ids, attention_mask, labels):
            return {"loss": self.student(input_ids, attention_mask, labels=labels).loss}

    runs.trained(tmp_path, Pair()).model.student.save_pretrained(tmp_path / "student")
    assert "checked 21 tensors" in repr(clean(tmp_path / "student", [MODEL], outputs=False))


def test_every_rule_is_accounted_for(saved, tmp_path):
    from tests.test_verdict import accounts

    assert accounts(clean(saved))[0] - RESULTS == {MODEL, runs.INFERENCE}
    assert accounts(trainguard.verify(saved, ignore=[MODEL, "results"]))[0] == {runs.INFERENCE}
    assert accounts(trainguard.verify(tmp_path / "nowhere"))[2] >= {MODEL, runs.INFERENCE}
    for report in (kit.train(kit.trainer(tmp_path)), trainguard.check(kit.trainer(tmp_path))):
        reasons = {entry.rule: entry.reason for entry in report.not_applicable}
        assert reasons[MODEL] == reasons[runs.INFERENCE] == "it is checked by `trainguard verify`"
