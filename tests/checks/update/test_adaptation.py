import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM, Trainer

import trainguard
from tests import kit
from trainguard.compat import peft_ as adapters
from trainguard.compat.transformers_ import saving, weightless

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

FROZEN, TIED, UNMATCHED = "new-tokens-frozen", "tied-weights-broken", "lora-target-unmatched"
NEW = [kit.VOCAB, kit.VOCAB + 1]
BOTH = ["embed_tokens", "lm_head"]

can_keep_ties = pytest.mark.skipif(
    not hasattr(peft.LoraConfig, "ensure_weight_tying"), reason="peft 0.17 has no ensure_weight_tying"
)


def lora(net, targets=("q_proj",), **settings):
    targets = list(targets) if isinstance(targets, tuple) else targets
    return peft.get_peft_model(net, peft.LoraConfig(target_modules=targets, **settings))


def logits(net, ids=range(5, 15)):
    return net.eval()(input_ids=torch.tensor([list(ids)])).logits.detach()


def reports(built, **settings):
    return trainguard.check(built, **settings), kit.train(built, **settings)


def extended(folder, net=None, *, used=NEW, mean=True, pad=False, **settings):
    """A LoRA trainer whose tokenizer has two more tokens, which row 3 uses."""
    tokenizer, net, data = kit.tokenizer(), net or kit.model(), kit.rows()
    tokenizer.add_tokens(["<call>", "<result>"])
    if pad:
        tokenizer.pad_token = "<call>"
    if net.config.vocab_size < len(tokenizer):
        net.resize_token_embeddings(len(tokenizer), mean_resizing=mean)
    data[3]["input_ids"][1:1] = used
    return kit.trainer(folder, lora(net, **settings), data, processing_class=tokenizer)


def distinguishes_new_tokens(net):
    return not torch.allclose(logits(net, [5, NEW[0]]), logits(net, [5, NEW[1]]), atol=1e-3)


@pytest.mark.quick
def test_new_tokens_under_lora_stay_indistinguishable(tmp_path):
    built = extended(tmp_path)
    for report in reports(built):
        finding = kit.only(report, FROZEN)
        assert (finding.evidence["tokens"], finding.rows) == (["<call>", "<result>"], (3,))
        assert f"trainable_token_indices={NEW}" in finding.fix
    assert not distinguishes_new_tokens(built.model)


@pytest.mark.parametrize(
    "fix", [{"trainable_token_indices": NEW}, {"modules_to_save": BOTH}, {"targets": ("q_proj", "embed_tokens")}]
)
def test_trained_rows_are_quiet(tmp_path, fix):
    built = extended(tmp_path, **fix)
    for report in reports(built):
        assert kit.loud(report) == []
        reasons = {entry.rule: entry.reason for entry in report.not_applicable}
        assert FROZEN in report.checked or reasons[FROZEN] == "the token embedding is trained"
    assert distinguishes_new_tokens(built.model)


def test_only_the_token_left_out_is_named(tmp_path):
    report = trainguard.check(extended(tmp_path, trainable_token_indices=NEW[:1]))
    assert kit.only(report, FROZEN).evidence["ids"] == NEW[1:]


@pytest.mark.parametrize(
    "settings", [pytest.param({"used": []}, marks=pytest.mark.quick), {"used": NEW[:1], "pad": True}]
)
def test_unused_tokens_and_padding_are_quiet(tmp_path, settings):
    kit.quiet(trainguard.check(extended(tmp_path, **settings)), FROZEN)


@pytest.mark.parametrize(("value", "cause"), [(0.0, "still zero"), (0.03, "unused rows"), (None, None)])
def test_rows_that_the_embedding_already_had(tmp_path, value, cause):
    net = kit.model(vocab_size=kit.VOCAB + 8)
    if value is not None:
        net.get_input_embeddings().weight.data[kit.VOCAB :] = value
    report = trainguard.check(extended(tmp_path, net))
    assert [cause in finding.message for finding in report.findings] == ([True] if cause else [])
    assert FROZEN in report.checked


def test_random_new_rows_are_known_from_the_checkpoint(tmp_path):
    kit.model().save_pretrained(tmp_path / "base")
    built = extended(tmp_path, AutoModelForCausalLM.from_pretrained(tmp_path / "base"), mean=False)
    assert "added after the checkpoint" in kit.only(trainguard.check(built), FROZEN).message
    built.model.to("meta")
    assert kit.only(trainguard.check(built), FROZEN).evidence["ids"] == NEW


def tied(folder, **settings):
    return kit.trainer(folder, lora(kit.model(tie_word_embeddings=True), **settings), args={"learning_rate": 1e-2})


def survives_merging(built, folder):
    trained = logits(built.model)
    built.model.merge_and_unload().save_pretrained(folder / "merged")
    return torch.allclose(trained, logits(AutoModelForCausalLM.from_pretrained(folder / "merged")), atol=1e-4)


@pytest.mark.parametrize("targets", [("lm_head",), ("embed_tokens",), tuple(BOTH)])
def test_an_adapter_on_a_tied_matrix_does_not_survive_merging(tmp_path, targets):
    built = tied(tmp_path, targets=targets)
    for report in reports(built):
        assert kit.loud(report) == [TIED]
        assert len(kit.only(report, TIED).evidence["trained"]) == len(targets)
    assert not survives_merging(built, tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({}, marks=pytest.mark.quick),
        pytest.param({"modules_to_save": BOTH, "ensure_weight_tying": True}, marks=can_keep_ties),
        {"trainable_token_indices": [7]},
    ],
)
def test_adapters_that_keep_the_tie_are_quiet(tmp_path, settings):
    built = tied(tmp_path, **settings)
    for report in reports(built):
        assert (report.findings, TIED in report.checked) == ([], True)
    assert survives_merging(built, tmp_path)


def test_saved_copies_are_reported_exactly_where_one_is_lost(tmp_path):
    built = tied(tmp_path, modules_to_save=BOTH)
    warned = TIED in kit.loud(kit.train(built))
    assert warned != survives_merging(built, tmp_path)
    assert warned != (adapters.merge_unties() or saving.LOADING_KEEPS_BOTH)


@can_keep_ties
def test_an_adapter_that_both_layers_share_is_a_note(tmp_path):
    report = trainguard.check(tied(tmp_path, targets=tuple(BOTH), ensure_weight_tying=True))
    assert kit.only(report, TIED).severity == "note"


def test_an_adapter_on_an_untied_head_is_quiet(tmp_path):
    report = kit.assert_unchanged(lambda: kit.trainer(tmp_path, lora(kit.model(), ("lm_head",))))
    assert TIED in [entry.rule for entry in report.not_applicable]


@pytest.mark.quick
def test_a_copied_head_is_reported_until_the_config_says_so(tmp_path):
    net = kit.model(tie_word_embeddings=True)
    net.lm_head.weight = nn.Parameter(net.lm_head.weight.detach().clone())
    built = kit.trainer(tmp_path, net)
    finding = kit.only(kit.train(built), TIED)
    assert finding.severity == ("note" if saving.LOADING_KEEPS_BOTH else "warning")
    net.config.tie_word_embeddings = False
    assert TIED in [entry.rule for entry in trainguard.check(built).not_applicable]
    net.config.tie_word_embeddings, trained = True, logits(net)
    net.tie_weights()
    assert not torch.allclose(trained, logits(net), atol=1e-4)


@pytest.mark.quick
def test_a_misspelt_target_adapts_nothing(tmp_path):
    built = kit.trainer(tmp_path, lora(kit.model(), ("q_proj", "v_prj")))
    assert not [name for name, p in built.model.named_parameters() if p.requires_grad and "v_proj" in name]
    for report in reports(built):
        assert kit.only(report, UNMATCHED).evidence["nearest"] == {"v_prj": "v_proj"}


def test_targets_and_ties_need_no_weights(tmp_path):
    net = lora(weightless.model(AutoModelForCausalLM, kit.model(tie_word_embeddings=True).config), ("lm_head", "wqkv"))
    report = trainguard.check(kit.trainer(tmp_path, net, cls=weightless.for_checking(Trainer)))
    assert sorted(kit.loud(report)) == [UNMATCHED, TIED]


def test_an_adapter_added_through_transformers_is_read(tmp_path):
    net = kit.model()
    net.add_adapter(peft.LoraConfig(target_modules=["q_proj", "c_attn"]))
    report = trainguard.check(kit.trainer(tmp_path, net))
    assert kit.only(report, UNMATCHED).evidence["unmatched"] == ["c_attn"]


@pytest.mark.quick
def test_a_list_of_targets_that_match_is_quiet(tmp_path):
    kit.quiet(kit.train(kit.trainer(tmp_path, lora(kit.model(), ("q_proj", "v_proj")))), UNMATCHED)


@pytest.mark.parametrize(
    "settings",
    [
        {"targets": ("q_proj", "v_proj")},
        {"targets": None},
        {"targets": "all-linear"},
        {"targets": r".*\.(q|x)_proj"},
        {"targets": ("layers.0.self_attn.q_proj", "mlp.up_proj")},
        {"targets": ("q_proj", "v_proj"), "exclude_modules": ["v_proj"], "layers_to_transform": [0]},
    ],
)
def test_targets_that_match_are_quiet(tmp_path, settings):
    kit.quiet(trainguard.check(kit.trainer(tmp_path, lora(kit.model(), **settings))), UNMATCHED)
