"""The four leak rules: each fault, its harm, its fix and its look-alikes."""

import copy

import datasets
import pytest
import torch
import transformers as hf
import trl
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import trainguard
from tests import kit
from trainguard.compat.transformers_ import weightless
from trainguard.probes.tiny_model import tiny_model

FUTURE, ROWS, PACKED, PADDING = "future-token-leak", "cross-row-leak", "packed-sample-leak", "padding-leak"
RULES = {FUTURE, ROWS, PACKED, PADDING}


class Attend(nn.Module):
    def __init__(self, fault=None):
        super().__init__()
        self.fault, self.qkv, self.out = fault, nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x, mask):
        query, key, value = self.qkv(x).chunk(3, -1)
        length = x.shape[1]
        seen = torch.ones(length, length, dtype=torch.bool).tril({"acausal": length, "one ahead": 1}.get(self.fault, 0))
        if mask.ndim == 4:
            seen = mask[:, 0]
        elif self.fault != "unmasked":
            seen = seen & mask[:, None].bool()
        scores = (query @ key.mT / 4).masked_fill(~seen, -1e9)
        return self.out(scores.softmax(0 if self.fault == "softmax" else -1) @ value)


class LM(nn.Module):
    def __init__(self, fault=None, extra=None, checkpointed=False):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.head = nn.Embedding(kit.VOCAB, 16), nn.Linear(16, kit.VOCAB)
        self.blocks = nn.ModuleList([Attend(), Attend(fault)])
        self.extra, self.checkpointed = extra or nn.Identity(), checkpointed

    def forward(self, input_ids, attention_mask, labels=None):
        x = self.words(input_ids)
        for block in self.blocks:
            x = x + (
                checkpoint(block, x, attention_mask, use_reentrant=True)
                if self.checkpointed
                else block(x, attention_mask)
            )
        logits = self.head(self.extra(x))
        loss = None if labels is None else F.cross_entropy(logits[:, :-1].mT, labels[:, 1:])
        return {"loss": loss, "logits": logits}


def left(features):
    flipped = kit.collate([{"input_ids": row["input_ids"][::-1]} for row in features])
    return {key: value.flip(1) for key, value in flipped.items()}


def report(folder, net, collator=kit.collate, data=None, args=None, **kwargs):
    built = kit.trainer(folder, net, data, collator, args={"max_steps": 2, **(args or {})}, **kwargs)
    result = kit.train(built)
    assert [entry for entry in result.skipped if entry.rule in RULES] == []
    return result


def leaks(result):
    return [(finding.rule, finding.location) for finding in result.findings if finding.rule in RULES]


def assert_no_leak(result, *checked, not_applicable=None):
    assert leaks(result) == []
    assert set(checked) <= set(result.checked)
    assert not_applicable is None or not_applicable in {entry.rule for entry in result.not_applicable}


def moves(net, batch, changed, watched):
    """The harm, without the guard: other tokens in one place give other logits in another."""
    other = copy.deepcopy(batch)
    other["input_ids"][changed] = 7
    return not torch.equal(net.eval()(**batch)["logits"][watched], net(**other)["logits"][watched])


LEAKS = {
    "acausal": (FUTURE, (0, -1), (0, -2)),
    "one ahead": (FUTURE, (0, -1), (0, -2)),
    "softmax": (ROWS, 1, 0),
    "unmasked": (PADDING, (0, 0), (0, -1)),
}
"""For each fault: its rule, the tokens to change, and the logits that then change."""


@pytest.mark.parametrize(
    ("fault", "checkpointed"),
    [
        *(pytest.param(fault, False, marks=pytest.mark.quick) for fault in ("acausal", "softmax", "unmasked")),
        ("one ahead", False),
        *((fault, True) for fault in LEAKS),
    ],
)
def test_a_real_leak_is_found_and_the_fixed_model_is_quiet(tmp_path, fault, checkpointed):
    rule, changed, watched = LEAKS[fault]
    batch = left([{"input_ids": [10, 11, 12, 13]}, {"input_ids": [20, 21, 22, 23, 24, 25]}])
    assert moves(LM(fault), batch, changed, watched)
    assert not moves(LM(), batch, changed, watched)
    result = report(tmp_path, LM(fault, checkpointed=checkpointed), left)
    assert leaks(result) == [(rule, "blocks.1")]
    assert "blocks.1 (Attend)" in kit.only(result, rule).message
    assert_no_leak(report(tmp_path, LM(checkpointed=checkpointed), left), FUTURE, ROWS, PADDING)


def test_preflight_finds_it_too_and_leaves_no_gradient(tmp_path):
    built = kit.trainer(tmp_path, LM("acausal"))
    built.model.blocks[0].register_full_backward_hook(lambda *_: pytest.fail("a backward hook ran"))
    before = kit.outcome(built)
    probed = trainguard.check(built, ignore=["memory-would-not-fit"])  # The count of memory has a backward pass.
    assert leaks(probed) == [("future-token-leak", "blocks.1")]
    assert kit.outcome(built) == before
    assert all(parameter.grad is None for parameter in built.model.parameters())


def test_an_embedding_with_max_norm_is_not_changed_by_the_probe(tmp_path):
    built = kit.trainer(tmp_path, LM())
    built.model.words.max_norm = 1.0
    before = kit.outcome(built)
    trainguard.check(built)
    assert (kit.outcome(built), built.model.words.max_norm) == (before, 1.0)


class OwnLoss(hf.Trainer):
    def compute_loss(self, model, inputs, **kwargs):
        labels = inputs.pop("labels")
        return F.cross_entropy(model(**inputs)["logits"][:, :-1].mT, labels[:, 1:])


def test_a_custom_next_token_loss(tmp_path):
    assert leaks(report(tmp_path, LM("acausal"), cls=OwnLoss)) == [("future-token-leak", "blocks.1")]


@pytest.mark.parametrize("variant", ["plain", "lora", "prompt", "bf16", "checkpointing"])
@pytest.mark.parametrize("is_decoder", [False, True])
def test_an_encoder_under_a_causal_head(tmp_path, variant, is_decoder):
    net = kit.model("bert", is_decoder=is_decoder)
    if variant == "lora":
        net = get_peft_model(net, LoraConfig(task_type="CAUSAL_LM"))
    elif variant == "prompt":
        net = get_peft_model(net, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    args = {"bf16": variant == "bf16", "gradient_checkpointing": variant == "checkpointing"}
    result = report(tmp_path, net, args=args)
    assert FUTURE in result.checked
    found = [(rule, place.partition("bert.")[2]) for rule, place in leaks(result)]
    assert found == ([] if is_decoder else [("future-token-leak", "encoder.layer.0.attention.self")])


def test_a_decoder_that_sees_ahead(tmp_path):
    data = [{**a, "labels": b["input_ids"]} for a, b in zip(kit.rows(), kit.rows(seed=1), strict=True)]
    net = kit.model("t5", hf.AutoModelForSeq2SeqLM)
    collator = hf.DataCollatorForSeq2Seq(kit.tokenizer(), net)
    assert_no_leak(report(tmp_path, net, collator, data), FUTURE)
    net.decoder.block[0].layer[2].register_forward_hook(lambda module, args, x: x + x.mean(1, keepdim=True))
    assert leaks(report(tmp_path, net, collator, data)) == [("future-token-leak", "decoder.block.0.layer.2")]


def test_a_masked_model_may_look_ahead(tmp_path):
    collator = hf.DataCollatorForLanguageModeling(kit.tokenizer(), mlm_probability=0.4)
    assert_no_leak(report(tmp_path, kit.model("bert", hf.AutoModelForMaskedLM), collator), ROWS, not_applicable=FUTURE)


class Prefix(LM):
    def forward(self, input_ids, attention_mask, labels, token_type_ids=None):
        prefix = torch.arange(input_ids.shape[1]).expand_as(input_ids) < 0
        prefix = labels == -100 if token_type_ids is None else prefix | (token_type_ids == 0)
        causal = torch.ones(input_ids.shape[1], input_ids.shape[1], dtype=torch.bool).tril()
        return super().forward(input_ids, (causal | prefix[:, None])[:, None], labels)


@pytest.mark.parametrize("mark", ["4-D mask", "token types", "labels"])
def test_a_bidirectional_prefix(tmp_path, mark):
    def collate(features):
        batch = kit.collate(features)
        if mark == "4-D mask":
            seen = torch.ones(12, 12, dtype=torch.bool).tril() | (torch.arange(12) < 8)
            batch["attention_mask"] = seen.expand(len(features), 1, 12, 12)
        elif mark == "token types":
            batch["token_type_ids"] = (torch.arange(12) >= 8).long().expand(len(features), 12)
        else:
            batch["labels"][:, :8] = -100
        return batch

    assert_no_leak(report(tmp_path, LM() if mark == "4-D mask" else Prefix(), collate, kit.rows(16, 12, 12)), FUTURE)


class Normed(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.mT).mT


class Capacity(nn.Linear):
    """Two experts, of which the second takes only the first five tokens of the batch that ask for it."""

    def forward(self, x):
        gate = super().forward(x).softmax(-1)[..., 1].flatten()
        taken = (gate > 0.5) & ((gate > 0.5).cumsum(0) <= 5)
        return x + x * (gate * taken).view(*x.shape[:2], 1)


class Fourier(nn.Module):
    """A causal convolution, whose rounding reaches every position."""

    def forward(self, x):
        length = x.shape[1]
        kernel = torch.fft.rfft(0.5 ** torch.arange(length), 2 * length)[:, None]
        return torch.fft.irfft(torch.fft.rfft(x, 2 * length, 1) * kernel, 2 * length, 1)[:, :length]


@pytest.mark.parametrize("extra", [Normed(16), Normed(16, track_running_stats=False), Capacity(16, 2), Fourier()])
def test_layers_that_only_seem_to_leak(tmp_path, extra):
    assert_no_leak(report(tmp_path, LM(extra=extra)), FUTURE, ROWS)


class Similarity(LM):
    def forward(self, input_ids, attention_mask, labels):
        vectors = self.blocks[0](self.words(input_ids), attention_mask)[:, 0]
        scores = vectors @ vectors.T
        return {"loss": F.cross_entropy(scores, torch.arange(len(scores))), "logits": scores}


def test_a_similarity_matrix(tmp_path):
    assert_no_leak(report(tmp_path, Similarity()), ROWS)


def test_padding_that_does_no_harm(tmp_path):
    assert_no_leak(report(tmp_path, LM("unmasked")), PADDING)
    assert_no_leak(report(tmp_path, LM("unmasked"), left, kit.rows(16, 8, 8)), not_applicable=PADDING)


@kit.needs_transformers_5  # Before it, FNet refuses an attention mask.
def test_a_model_that_takes_no_mask_is_not_judged_on_padding(tmp_path):
    masked = hf.DataCollatorForLanguageModeling(kit.tokenizer(), mlm_probability=0.4)
    assert_no_leak(report(tmp_path, kit.model("fnet", hf.AutoModelForMaskedLM), masked), not_applicable=PADDING)


def test_no_probe_is_called_not_applicable_if_no_batch_could_be_probed(tmp_path):
    built = kit.trainer(tmp_path, data=[{"input_ids": [5, 6, 999, 2]}] * 4)
    guard = trainguard.attach(built, select=[*RULES, "token-id-out-of-range"])
    with pytest.raises(trainguard.TrainGuardError):
        built.train()
    assert {entry.rule for entry in guard.report.skipped} >= RULES


def test_the_padding_probe_waits_for_padding(tmp_path):
    data = kit.Stream(kit.rows(8, 8, 8) + kit.rows(8))
    assert kit.only(report(tmp_path, LM("unmasked"), left, data, {"max_steps": 4}), "padding-leak").step == 3


def flattening(*, mask=False, **options):
    def collate(features):
        batch = hf.DataCollatorWithFlattening(**options)(features)
        return batch | ({"attention_mask": torch.ones_like(batch["input_ids"])} if mask else {})

    return collate


@pytest.mark.quick
def test_a_mask_of_ones_hides_the_boundaries(tmp_path):
    pair = [{"input_ids": [10, 11, 12]}, {"input_ids": [20, 21, 22]}]
    for mask in (True, False):
        net = kit.model(use_cache=False)
        assert moves(net, flattening(mask=mask)(pair), (0, 1), (0, -1)) == mask
        result = report(tmp_path, net, flattening(mask=mask, return_flash_attn_kwargs=True))
        assert leaks(result) == ([("packed-sample-leak", "model.layers.0.self_attn")] if mask else [])
        assert PACKED in result.checked
        assert not mask or "2-D attention_mask" in kit.only(result, "packed-sample-leak").fix


def test_boundaries_that_only_flash_attention_reads(tmp_path):
    result = report(tmp_path, kit.model(), flattening(return_position_ids=False, return_flash_attn_kwargs=True))
    assert kit.only(result, "packed-sample-leak").evidence["marked_by"] == "cu_seq_lens_q"


def test_concatenation_without_boundaries(tmp_path):
    assert_no_leak(report(tmp_path, kit.model(), flattening(return_position_ids=False)), not_applicable=PACKED)


@pytest.mark.parametrize("is_decoder", [False, True])
def test_sft_with_its_fused_head(tmp_path, is_decoder):
    built = trl.SFTTrainer(
        kit.model("bert", is_decoder=is_decoder),
        kit.arguments(tmp_path, trl.SFTConfig, max_steps=1),
        train_dataset=datasets.Dataset.from_dict({"text": kit.texts()}),
        processing_class=kit.tokenizer(),
    )
    result = kit.train(built)
    assert [entry for entry in result.skipped if entry.rule in RULES] == []
    assert FUTURE in result.checked
    assert [rule for rule, _ in leaks(result)] == ([] if is_decoder else ["future-token-leak"])


def without_weights(folder, net):
    return kit.trainer(folder, net, cls=weightless.for_checking(hf.Trainer))


def test_a_model_without_weights_is_probed_as_a_tiny_model(tmp_path):
    net = weightless.model(hf.AutoModelForCausalLM, hf.BertConfig(vocab_size=kit.VOCAB))
    finding = kit.only(trainguard.check(without_weights(tmp_path, net)), "future-token-leak")
    assert (finding.location, finding.evidence["twin"]) == ("bert.encoder.layer.0.attention.self", True)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3", "mixtral", "gemma2", "phi3", "opt", "gpt_neox"])
def test_tiny_versions_of_full_size_models_run(kind):
    net = weightless.model(hf.AutoModelForCausalLM, hf.AutoConfig.for_model(kind, vocab_size=64, pad_token_id=0))
    config = net.config.to_dict()
    tiny = tiny_model(net, torch.device("cpu"))
    assert (net.config.to_dict(), type(tiny)) == (config, type(net))
    assert tiny(**kit.collate(kit.rows(2))).loss.isfinite()
    assert tiny.num_parameters() < 1_000_000


def test_an_edited_model_has_no_tiny_version(tmp_path):
    net = weightless.model(hf.AutoModelForCausalLM, kit.model().config)
    net.model.norm = Fourier()
    skipped = {entry.rule: entry.reason for entry in trainguard.check(without_weights(tmp_path, net)).skipped}
    assert "no tiny model" in skipped["future-token-leak"]


class Shrinking(nn.Linear):
    def forward(self, x):
        with torch.no_grad():
            self.weight.mul_(0.9)
            self.bias.data = self.bias.data + 1
        return super().forward(x)


def test_a_layer_that_writes_to_its_weights_trains_unchanged(tmp_path):
    net = LM(extra=Shrinking(16, 16))
    kit.quiet(kit.assert_unchanged(lambda: kit.trainer(tmp_path, copy.deepcopy(net))), FUTURE)


def test_reversible_layers_leave_no_gradient(tmp_path):
    sizes = {"axial_pos_embds": False, "attn_layers": ["local"], "attention_head_size": 4, "feed_forward_size": 16}
    built = kit.trainer(
        tmp_path, kit.model("reformer", is_decoder=True, local_attn_chunk_length=4, **sizes), kit.rows(8, 8, 8)
    )
    result = trainguard.check(built)
    assert all(weight.grad is None and weight.requires_grad for weight in built.model.parameters())
    assert_no_leak(result, FUTURE)


class Windowed(LM):
    def forward(self, input_ids, attention_mask, labels):
        logits = super().forward(F.pad(input_ids, (0, 3)), F.pad(attention_mask, (0, 3)))["logits"][:, :-3]
        return {"loss": F.cross_entropy(logits[:, :-1].mT, labels[:, 1:]), "logits": logits}


def test_a_model_that_pads_its_own_input(tmp_path):
    assert_no_leak(report(tmp_path, Windowed()), FUTURE)
    assert [rule for rule, _ in leaks(report(tmp_path, Windowed("acausal")))] == ["future-token-leak"]
