"""Each weight in use has been loaded, or is trained."""

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from tests import kit

peft = pytest.importorskip("peft")
pytestmark = kit.needs_transformers_5
quick_when_live = pytest.mark.parametrize("mode", [pytest.param("live", marks=pytest.mark.quick), "check"])


def saved(folder, net, spread=0.1):
    """Its norm weights vary, as they do after training."""
    for name, weight in net.named_parameters():
        if weight.ndim == 1 and name.endswith("weight"):
            torch.nn.init.normal_(weight, 1, spread)
    net.save_pretrained(folder / "base")
    return folder / "base"


def classify(folder, net, mode="live", **settings):
    return kit.judged(kit.trainer(folder / "run", net, kit.topics(), kit.labelled), mode, **settings)


def lora(net, **options):
    return peft.get_peft_model(net, peft.LoraConfig(**options))


@quick_when_live
@pytest.mark.parametrize("kept", [[], ["pooler"]])
def test_a_new_pooler_under_an_adapter(tmp_path, mode, kept):
    base = saved(tmp_path, kit.model("bert", hf.AutoModelForMaskedLM))
    net = hf.AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
    net = lora(net, task_type="SEQ_CLS", modules_to_save=list(kept))
    report = classify(tmp_path, net, mode)
    if kept:
        kit.quiet(report, "random-weights-frozen")
    else:
        assert "['bert.pooler.dense'] to the adapter's modules_to_save" in kit.only(report, "random-weights-frozen").fix


def test_a_new_pooler_that_is_not_used_and_frozen_lora_factors(tmp_path):
    net = lora(hf.AutoModel.from_pretrained(saved(tmp_path, kit.model("bert", hf.AutoModelForMaskedLM))))
    for name, weight in net.named_parameters():
        weight.requires_grad &= "lora_A" not in name

    class Mean(hf.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            return model(inputs["input_ids"], inputs["attention_mask"]).last_hidden_state[:, 0, 0].square().mean()

    kit.quiet(kit.train(kit.trainer(tmp_path / "run", net, collator=kit.padded, cls=Mean)), "random-weights-frozen")


def test_layers_that_do_not_fit_the_checkpoint(tmp_path):
    base, load = (
        saved(tmp_path, kit.classifier(num_hidden_layers=1)),
        hf.AutoModelForSequenceClassification.from_pretrained,
    )
    assert kit.loud(classify(tmp_path, load(base, num_hidden_layers=6))) == ["weights-not-loaded"]
    kit.quiet(classify(tmp_path, load(base)), "weights-not-loaded")


@pytest.mark.quick
@pytest.mark.parametrize("layers", [1, 4])
def test_loading_is_read_with_only_this_rule(tmp_path, layers):
    base = saved(tmp_path, kit.classifier(num_hidden_layers=1))
    net = hf.AutoModelForSequenceClassification.from_pretrained(base, num_hidden_layers=layers)
    report = classify(tmp_path, net, select=["weights-not-loaded"])
    assert (kit.loud(report), report.checked) == (["weights-not-loaded"] * (layers > 1), ["weights-not-loaded"])


@pytest.mark.parametrize("then", ["nothing", "load", "swap", "resize"])
def test_a_classifier_that_is_built_from_a_checkpoints_config(tmp_path, then):
    base = saved(tmp_path, kit.classifier())
    config = hf.AutoConfig.from_pretrained(base, **{"num_hidden_layers": 1} if then == "resize" else {})
    net = hf.AutoModelForSequenceClassification.from_config(config)
    if then == "swap":
        net.bert = hf.AutoModel.from_pretrained(saved(tmp_path, kit.model("bert", hf.AutoModel), spread=0))
    if then == "load":
        net.load_state_dict(load_file(base / "model.safetensors"))
    report = classify(tmp_path, net)
    assert kit.loud(report) == ["weights-not-loaded"] * (then == "nothing")
    assert "weights-not-loaded" in {*report.checked, *(entry.rule for entry in report.not_applicable)}


@pytest.mark.parametrize("adapted", [False, True])
def test_a_language_model_may_start_from_a_config_unless_it_is_frozen(tmp_path, adapted):
    net = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(saved(tmp_path, kit.model())))
    report = kit.train(kit.trainer(tmp_path / "run", lora(net, task_type="CAUSAL_LM") if adapted else net))
    assert (kit.loud(report), "weights-not-loaded" in report.checked) == (["weights-not-loaded"] * adapted, True)


@pytest.mark.filterwarnings("ignore:.*adapter")
@quick_when_live
@pytest.mark.parametrize("prefix", ["", "module."])
def test_an_adapter_whose_keys_match_nothing(tmp_path, mode, prefix):
    lora(kit.model(), task_type="CAUSAL_LM", init_lora_weights=True).save_pretrained(tmp_path)
    file = tmp_path / "adapter_model.safetensors"
    save_file({prefix + name: weight + 0.01 for name, weight in load_file(file).items()}, file)
    net = peft.PeftModel.from_pretrained(kit.model(), tmp_path, is_trainable=True)
    report = kit.judged(kit.trainer(tmp_path / "run", net), mode)
    assert (kit.loud(report), "adapter-not-loaded" in report.checked) == (["adapter-not-loaded"] * bool(prefix), True)


@pytest.mark.filterwarnings("ignore")
def test_an_adapter_around_an_adapter(tmp_path):
    once = lora(kit.model(), task_type="CAUSAL_LM")
    kit.quiet(kit.train(kit.trainer(tmp_path, once)), "adapter-not-loaded")
    report = kit.train(kit.trainer(tmp_path, lora(once, task_type="CAUSAL_LM")))
    assert "twice" in kit.only(report, "adapter-not-loaded").message


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"tokenizer": True}, "different vocabulary"),
        ({"load": {"num_hidden_layers": 3}}, "not loaded, and are random: model.layers.2"),
        ({"load": {"hidden_act": "relu"}}, "differs from the checkpoint's in hidden_act"),
        ({"adapter": True}, "random lora_B matrices"),
        pytest.param({}, "the tokenizer matches", marks=pytest.mark.quick),
    ],
)
def test_the_cause_of_a_first_loss_at_chance(tmp_path, change, said):
    base = saved(tmp_path, kit.model())
    (tokenizer := kit.tokenizer()).save_pretrained(base)
    if change.get("tokenizer"):
        (base / "tokenizer.json").write_text((base / "tokenizer.json").read_text().replace('"w', '"v'))
    net = hf.AutoModelForCausalLM.from_pretrained(base, **change.get("load", {}))
    net = lora(net, task_type="CAUSAL_LM", init_lora_weights=False) if change.get("adapter") else net
    report = kit.train(kit.trainer(tmp_path / "run", net, processing_class=tokenizer))
    finding = kit.only(report, "first-loss-at-chance")
    assert said in finding.message
    assert ("Load the tokenizer" in finding.fix) == ("tokenizer" in change)
