"""The probes and the trial evaluation of a model on a GPU. They run on the host, and leave the device alone."""

import os
from functools import partial

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import trainguard
from tests import kit
from tests.gpu import devices
from tests.gpu import kit as gpu
from trainguard.checks.layout.facts.leaks import FutureLeak, PaddingLeak, RowLeak
from trainguard.checks.layout.readers.axes import probe_axes
from trainguard.checks.layout.readers.leaks import probe_leaks
from trainguard.checks.update.readers.nonfinite_origin import fails_alone
from trainguard.compat.patcher import Patcher
from trainguard.compat.transformers_.flash import use_plain_flash_attention
from trainguard.inspection.batch import batch_facts
from trainguard.inspection.setup import read_setup
from trainguard.isolation.dry_run import Unavailable
from trainguard.probes.model_dry_run import ModelDryRun

pytestmark = pytest.mark.gpu

LEAKS = {"future-token-leak", "cross-row-leak", "packed-sample-leak", "padding-leak"}
PROBES = LEAKS | {"reshape-mixes-axes"}
FLASH = {"attn_implementation": "flash_attention_2", "dtype": torch.bfloat16}
EVALUATES = {"eval_strategy": "steps", "eval_steps": 2, "max_steps": 2}


@pytest.fixture(params=["copied", pytest.param("too large", marks=pytest.mark.slow)])
def size(request):
    if request.param == "too large":
        request.getfixturevalue("too_large_to_copy")


@pytest.fixture
def flash():
    pytest.importorskip("flash_attn")


def probed(folder, net, collator=kit.collate, data=None, **options):
    """The rules of the probes that fired, with their places. None of them was skipped."""
    report = kit.train(gpu.trainer(folder, net, data, collator, args={"max_steps": 1}, **options), **gpu.UNTRAINED)
    assert [entry for entry in report.skipped if entry.rule in PROBES] == []
    assert {"future-token-leak", "reshape-mixes-axes"} <= set(report.checked)
    return [(finding.rule, finding.location) for finding in report.findings if finding.rule in PROBES]


def left(rows):
    flipped = kit.collate([{"input_ids": row["input_ids"][::-1]} for row in rows])
    return {key: value.flip(1) for key, value in flipped.items()}


def test_the_probes_take_no_memory_on_the_device(tmp_path, too_large_to_copy):
    built = gpu.trainer(tmp_path)
    dry_run, setup, inputs = ModelDryRun(built.model, built), read_setup(built), kit.collate(kit.rows(4))
    kinds = {RowLeak, FutureLeak, PaddingLeak}

    def probe():
        assert probe_axes(dry_run, batch_facts(inputs), setup) == []
        assert probe_leaks(dry_run, inputs, batch_facts(inputs), setup, kinds) == dict.fromkeys(kinds)

    assert devices.peak_of(probe) == 0


def test_a_bad_label_in_the_probed_rows_reaches_no_kernel(tmp_path, too_large_to_copy):
    def padded_with_minus_one(rows):
        batch = kit.collate(rows)
        return batch | {"labels": batch["labels"].clamp(min=-1)}

    assert kit.stopped(gpu.trainer(tmp_path, collator=padded_with_minus_one)).rule == "label-out-of-range"
    devices.assert_usable()


def packed(rows, *, per_row=2, keys=("position_ids",)):
    """Documents of six tokens."""
    ids = torch.tensor([(row["input_ids"] * 2)[:6] for row in rows]).view(-1, 6 * per_row)
    offsets = torch.arange(0, ids.numel() + 1, 6, dtype=torch.int32)
    marks = {"position_ids": torch.arange(6).repeat(len(ids), per_row)}
    marks |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": 6, "max_length_k": 6}
    return {"input_ids": ids, "labels": ids.clone()} | {key: it for key, it in marks.items() if key.startswith(keys)}


@pytest.mark.parametrize(
    ("attention", "collator", "leaks"),
    [
        (FLASH, partial(packed, keys=("position_ids", "cu_seq", "max_length")), False),
        (FLASH, partial(packed, keys=("position_ids", "cu_seq")), True),
        pytest.param(FLASH, packed, True, marks=pytest.mark.slow),
        pytest.param(FLASH, partial(packed, per_row=4), False, marks=pytest.mark.slow),
        pytest.param({}, packed, False, marks=pytest.mark.slow),
        pytest.param({}, partial(packed, per_row=4, keys=("cu_seq", "max_length")), True, marks=pytest.mark.slow),
    ],
)
def test_borders_count_as_they_do_on_the_device(tmp_path, flash, too_large_to_copy, attention, collator, leaks):
    net = gpu.loaded(tmp_path, config={"use_cache": False}, **attention)
    batch = {key: it.cuda() if torch.is_tensor(it) else it for key, it in collator(kit.rows(4)).items()}
    other = batch["input_ids"].index_fill(1, torch.tensor([2], device="cuda"), 7)
    with torch.no_grad():
        before, after = (net(**batch | {"input_ids": ids}).logits[0, 6:12] for ids in (batch["input_ids"], other))
    assert torch.equal(before, after) != leaks
    assert probed(tmp_path, net, collator) == [("packed-sample-leak", "model.layers.0.self_attn")] * leaks


def test_a_loss_that_drops_the_mask_under_flash_attention(tmp_path, flash, too_large_to_copy):
    class Forgets(hf.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            return self.model(input_ids=inputs["input_ids"], labels=inputs["labels"]).loss

    found = probed(tmp_path, gpu.loaded(tmp_path, **FLASH), left, cls=Forgets)
    assert found == [("padding-leak", "model.layers.0.self_attn")]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "path"), [("llama", "model.layers.1.self_attn"), ("gpt2", "transformer.h.1.attn")])
def test_attention_that_was_made_bidirectional(tmp_path, flash, too_large_to_copy, kind, path):
    net = gpu.loaded(tmp_path, kind, **FLASH)
    net.get_submodule(path).is_causal = False
    assert probed(tmp_path, net) == [("future-token-leak", path)]


class Attention(nn.Module):
    """It keeps its mask as a plain attribute, and remembers its device."""

    def __init__(self, ahead):
        super().__init__()
        self.device, self.qkv = torch.device("cuda"), nn.Linear(16, 48)
        self.hidden = {"ahead": torch.ones(32, 32, dtype=torch.bool, device="cuda").triu(1 + ahead)}

    def forward(self, x):
        query, key, value = self.qkv(x).chunk(3, -1)
        length = x.shape[1]
        scores = (query @ key.mT + torch.zeros(length, device=self.device)) * torch.tensor([0.25]).cuda()
        return scores.masked_fill(self.hidden["ahead"][:length, :length], -1e4).softmax(-1) @ value


class OwnModel(nn.Module):
    def __init__(self, ahead=0):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.mixer, self.head = nn.Embedding(kit.VOCAB, 16), Attention(ahead), nn.Linear(16, kit.VOCAB)
        self.calls = 0
        weight = torch.ones(kit.VOCAB).to("cuda")
        self.loss = lambda logits, labels: F.cross_entropy(logits[:, :-1].mT, labels[:, 1:], weight)

    def forward(self, input_ids, attention_mask=None, labels=None):
        self.calls += 1
        x = self.words(input_ids)
        logits = self.head(x + checkpoint(self.mixer, x, use_reentrant=False))
        return {"loss": None if labels is None else self.loss(logits, labels), "logits": logits}


def test_a_model_of_ones_own_keeps_its_probes_in_every_run(tmp_path, size):
    assert probed(tmp_path, OwnModel()) == []
    net = OwnModel(ahead=1)
    assert probed(tmp_path, net) == [("future-token-leak", "mixer")]
    assert net.calls == 1


@pytest.mark.slow
def test_a_check_of_a_model_of_ones_own(tmp_path):
    report = trainguard.check(gpu.trainer(tmp_path, OwnModel(ahead=1)), ignore=["memory-would-not-fit"])
    assert kit.loud(report) == ["future-token-leak"]


def test_a_hook_in_a_model_with_hub_kernels(tmp_path, size):
    net = gpu.loaded(tmp_path)
    net.model.layers[1].mlp.register_forward_hook(lambda module, args, x: x + x.mean(0))
    assert probed(tmp_path, net) == [("cross-row-leak", "model.layers.1.mlp")]


@pytest.mark.slow
def test_a_layer_that_calls_flash_attention_itself(tmp_path, flash):
    import flash_attn

    class Flash(nn.Linear):
        def forward(self, x):
            query, key, value = super().forward(x).bfloat16().unflatten(-1, (3, 2, 8)).unbind(2)
            return flash_attn.flash_attn_func(query, key, value).flatten(2).float()

    net = OwnModel()
    net.mixer = Flash(16, 48)
    assert probed(tmp_path, net) == [("future-token-leak", "mixer")]


@pytest.mark.slow
def test_code_that_needs_the_device_is_skipped_and_not_blamed(tmp_path):
    def needs_the_device(module, args):
        assert args[0].is_cuda

    net = OwnModel()
    net.head.register_forward_pre_hook(needs_the_device)
    built = gpu.trainer(tmp_path, net, args=EVALUATES, eval_dataset=kit.rows(4))
    assert kit.loud(trainguard.check(built, ignore=["memory-would-not-fit"])) == []
    report = kit.train(built)
    reasons = {entry.rule: entry.reason for entry in report.skipped}
    assert kit.loud(report) == []
    assert all("only on an accelerator" in reasons[rule] for rule in ("future-token-leak", "eval-would-fail"))


@pytest.mark.slow
def test_without_fork_a_tiny_model_is_probed_on_the_host(tmp_path, monkeypatch, flash):
    monkeypatch.delattr(os, "fork")
    assert probed(tmp_path, gpu.loaded(tmp_path, config={"use_cache": False}, **FLASH), packed) == [
        ("packed-sample-leak", "model.layers.0.self_attn")
    ]


def quantised(folder):
    peft = pytest.importorskip("peft")
    pytest.importorskip("bitsandbytes")
    net = gpu.loaded(folder, quantization_config=hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"))
    return peft.get_peft_model(net, peft.LoraConfig(task_type="CAUSAL_LM"))


def on_two_devices(folder):
    first = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.layers.0"), 0)
    return gpu.loaded(folder, device_map=first | dict.fromkeys(("model.layers.1", "model.norm", "lm_head"), 1))


@pytest.mark.parametrize(
    "load",
    [
        quantised,
        pytest.param(partial(gpu.loaded, **FLASH), marks=pytest.mark.slow),
        pytest.param(on_two_devices, marks=pytest.mark.slow),
    ],
)
def test_the_first_evaluation_is_tried(tmp_path, request, flash, size, load):
    if load is on_two_devices:
        request.getfixturevalue("two_devices")
    options = {"eval_dataset": kit.rows(4, seed=1), "compute_metrics": lambda result: result.logits}
    built = gpu.trainer(tmp_path, load(tmp_path), args=EVALUATES, **options)
    callback = kit.guard(built, **gpu.UNTRAINED)
    with pytest.raises(AttributeError):
        built.train()
    assert "has no attribute 'logits'" in kit.only(callback.report, "eval-would-fail").message
    assert [entry for entry in callback.report.skipped if entry.rule in PROBES] == []


@pytest.mark.slow
def test_a_loss_with_a_teacher_and_weights_on_the_device(tmp_path, size):
    weight = torch.ones(kit.VOCAB, device="cuda")

    class Distils(hf.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
            with torch.no_grad():
                taught = self.teacher(**inputs).logits.softmax(-1)
            outputs = model(**inputs)
            loss = outputs.loss + F.cross_entropy(outputs.logits.mT, taught.mT, weight)
            return (loss, outputs) if return_outputs else loss

    built = gpu.trainer(tmp_path, cls=Distils, args=EVALUATES | {"bf16": True}, eval_dataset=kit.rows(4, seed=1))
    built.teacher = gpu.loaded(tmp_path)
    report = kit.train(built, **gpu.UNTRAINED)
    assert kit.loud(report) == []
    assert {"eval-would-fail", "future-token-leak", "cross-row-leak"} <= set(report.checked)


@pytest.mark.slow
def test_the_metrics_of_sft(tmp_path, too_large_to_copy):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    args = kit.arguments(tmp_path, trl.SFTConfig, use_cpu=False, bf16=True, **EVALUATES)
    data = datasets.Dataset.from_list(kit.rows())
    options = {"processing_class": kit.tokenizer(), "compute_metrics": lambda result: result.logits}
    built = trl.SFTTrainer(gpu.loaded(tmp_path), args, train_dataset=data, eval_dataset=data, **options)
    callback = kit.guard(built, **gpu.UNTRAINED)
    with pytest.raises(AttributeError):
        built.train()
    assert "has no attribute 'logits'" in kit.only(callback.report, "eval-would-fail").message


def overflowing(folder):
    """Its second layer overflows from the second step on."""
    net = gpu.loaded(folder)
    built = gpu.trainer(folder, net, kit.rows(16, 32, 32))
    built.add_callback(kit.AfterFirstStep(lambda: net.model.layers[1].mlp.up_proj.weight.data.fill_(3e38)))
    return built


def test_a_module_that_overflows_is_named(tmp_path, size):
    assert "model.layers.1.mlp.up_proj" in kit.stopped(overflowing(tmp_path), **gpu.UNTRAINED).message


def test_a_pass_on_the_device_stays_below_the_peak_and_within_the_free_memory(tmp_path, too_large_to_copy):
    dry_run, inputs = ModelDryRun(gpu.loaded(tmp_path)), kit.collate(kit.rows(4, 32, 32))
    on_device = {key: value.cuda() for key, value in inputs.items()}

    def replay():
        with torch.no_grad():
            return dry_run.run_before_stopping(
                lambda it: it.call(on_device).loss.item(), batch_facts(inputs), stops=True
            )

    def is_skipped():
        with pytest.raises(Unavailable):
            replay()

    assert devices.peak_of(is_skipped) == 0
    torch.empty(64 << 20, dtype=torch.uint8, device="cuda")
    assert replay() > 0
    with devices.free_memory(1024):
        is_skipped()


def test_the_batch_whose_gradients_fail_on_this_rank_is_found(tmp_path, size):
    net = gpu.loaded(tmp_path)
    net.model.embed_tokens.weight.data[9] = torch.nan
    sound, failing = (batch_facts(kit.collate([{"input_ids": [5, 6, 7, last]}])) for last in (8, 9))
    torch.empty(64 << 20, dtype=torch.uint8, device="cuda")
    assert [batch is failing for batch in fails_alone(ModelDryRun(net), [sound, failing], stops=True)] == [True]
    assert all(parameter.grad is None for parameter in net.parameters())


def test_the_plain_flash_attention_computes_what_the_kernel_does(flash):
    import flash_attn

    torch.manual_seed(0)
    q, k, v = (torch.randn(9, heads, 16, device="cuda").half() for heads in (4, 2, 2))
    offsets = torch.tensor([0, 4, 9], dtype=torch.int32, device="cuda")
    expected = flash_attn.flash_attn_varlen_func(q, k, v, offsets, offsets, 5, 5, causal=True)
    with Patcher() as patcher:
        use_plain_flash_attention(nn.Identity(), patcher)
        found = flash_attn.flash_attn_varlen_func(q.cpu(), k.cpu(), v.cpu(), offsets, offsets, 5, 5, causal=True)
    torch.testing.assert_close(found, expected.cpu(), atol=5e-3, rtol=0)
