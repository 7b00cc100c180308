"""A loss that is one node of the autograd graph keeps the label rules. tests/frameworks/ has Liger's and Unsloth's."""

from types import FunctionType, MethodType

import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

from tests import kit
from trainguard.checks.labels.readers.loss_terms import LossTerms

LABEL_RULES = {"label-shift", "padding-in-loss", "nothing-supervised", "stop-token-not-trained"}
PROBES = {"ignore": ["layout"]}


class Kernel(torch.autograd.Function):
    """The head and the cross-entropy in one step, outside torch. Like a Triton kernel, it checks no label."""

    launched: list[int] = []  # noqa: RUF012

    @staticmethod
    def forward(ctx, hidden, weight, targets, ignore_index):
        states, matrix = (each.detach().reshape(-1, each.shape[-1]).numpy() for each in (hidden, weight))
        trained = (wanted := targets.flatten().numpy()) != ignore_index
        Kernel.launched += wanted[trained].tolist()
        scores = np.exp(states @ matrix.T)
        scores /= scores.sum(1, keepdims=True)
        chosen = np.arange(len(matrix)) == wanted[:, None]
        error = (scores - chosen) * trained[:, None] / np.float32(max(trained.sum(), 1))
        ctx.gradients = torch.tensor(error @ matrix).view(hidden.shape), torch.tensor(error.T @ states)
        return torch.tensor(-np.log(scores[chosen & trained[:, None]]).sum() / max(trained.sum(), 1)).float()

    @staticmethod
    def backward(ctx, gradient):
        return *(gradient * each for each in ctx.gradients), None, None


class LibraryKernel(Kernel):
    __module__ = "liger_kernel.ops"


def library_forward(self, input_ids, attention_mask=None, labels=None):
    hidden = self.model(input_ids, attention_mask).last_hidden_state
    return {"loss": LibraryKernel.apply(hidden, self.lm_head.weight, F.pad(labels[:, 1:], (0, 1), value=-100), -100)}


def library_model():
    """With a `forward` that comes from where Liger's does."""
    net, namespace = kit.model(), globals() | {"__name__": "liger_kernel.transformers"}
    net.forward = MethodType(FunctionType(library_forward.__code__, namespace, argdefs=(None, None)), net)
    return net


def states(model, inputs):
    return model.base_model(inputs["input_ids"], attention_mask=inputs["attention_mask"]).last_hidden_state


def shifting(model, inputs):
    return Kernel.apply(states(model, inputs)[:, :-1], model.lm_head.weight, inputs["labels"][:, 1:], -100)


def not_shifting(model, inputs):
    return Kernel.apply(states(model, inputs).flatten(0, 1), model.lm_head.weight, inputs["labels"], -100)


def masking(model, inputs):
    return Kernel.apply(states(model, inputs)[:, :-1], model.lm_head.weight, inputs["labels"][:, 1:], kit.PAD)


def from_the_ids(model, inputs):
    return masking(model, inputs | {"labels": inputs["input_ids"]})


def in_chunks(model, inputs):
    chunks = zip(states(model, inputs)[:, :-1].split(3, 1), inputs["labels"][:, 1:].split(3, 1), strict=True)
    return sum(Kernel.apply(hidden, model.lm_head.weight, targets, -100) for hidden, targets in chunks)


def on_logits(model, inputs):
    logits = model(inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits[:, :-1]
    return Kernel.apply(logits, torch.eye(kit.VOCAB), inputs["labels"][:, 1:], -100)


def distilling(model, inputs):
    """At the positions of the labels, which it does not shift."""

    def divergence(hidden):
        teacher = torch.randn(len(hidden), kit.VOCAB, generator=torch.Generator().manual_seed(0))
        return F.cross_entropy(model.lm_head(hidden), teacher.softmax(-1))

    hidden = states(model, inputs)[inputs["labels"] != -100]
    return torch.utils.checkpoint.checkpoint(divergence, hidden, use_reentrant=True)


def the_models(model, inputs):
    return model(**inputs)["loss"]


def relabelled(change):
    return lambda rows: (batch := kit.collate(rows)) | {"labels": change(batch["labels"], batch["input_ids"])}


def cut_before_padding(rows):
    """A row's last target is not among its inputs."""
    inputs, targets = (kit.collate([{"input_ids": row["input_ids"][part]} for row in rows]) for part in np.s_[:-1, 1:])
    return inputs | {"labels": targets["labels"]}


shifted = relabelled(lambda labels, ids: F.pad(labels[:, 1:], (0, 1), value=-100))
unmasked = relabelled(lambda labels, ids: ids.clone())
empty = relabelled(lambda labels, ids: torch.full_like(labels, -100))
without_stop = relabelled(lambda labels, ids: labels.masked_fill(ids == kit.EOS, -100))


def with_label(value):
    return relabelled(lambda labels, ids: labels.index_fill(1, torch.tensor([3]), value))


def build(folder, loss, collator=kit.collate, net=None, **args):
    class Own(hf.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            return loss(model, inputs)

    Kernel.launched.clear()
    net = net or (library_model() if loss in (None, the_models) else kit.model())
    options = {"cls": Own if loss else hf.Trainer, "args": args, "processing_class": kit.tokenizer()}
    return kit.trainer(folder, net, kit.rows(24), collator, **options)


def found(report):
    return [(each.rule, each.severity) for each in report.findings if each.severity != "note"]


@pytest.mark.parametrize(
    ("loss", "collator"),
    [
        *((loss, kit.collate) for loss in (None, the_models, shifting, in_chunks, on_logits)),
        *[(not_shifting, shifted), (not_shifting, cut_before_padding), (masking, unmasked), (from_the_ids, empty)],
    ],
)
def test_a_correct_loss_is_checked_and_unchanged(tmp_path, loss, collator):
    report = kit.assert_unchanged(lambda: build(tmp_path, loss, collator, max_steps=6), **PROBES)
    assert LABEL_RULES - set(report.checked) <= (
        {"stop-token-not-trained"} if collator is cut_before_padding else set()
    )


@pytest.mark.parametrize("loss", [None, the_models, shifting])
@pytest.mark.parametrize(
    ("collator", "rule", "is_certain"),
    [
        (shifted, "label-shift", True),
        (empty, "nothing-supervised", True),
        (unmasked, "padding-in-loss", False),
        (without_stop, "stop-token-not-trained", False),
    ],
)
def test_a_fault_is_an_error_only_in_the_libraries_code(tmp_path, loss, collator, rule, is_certain):
    report = kit.train(build(tmp_path, loss, collator, max_steps=6), on_error="warn", **PROBES)
    assert {name for name, _ in found(report)} == {rule}
    assert (report.verdict == "fail") is (is_certain and loss is None)


@kit.both_ways
@pytest.mark.parametrize(
    ("loss", "collator"), [(not_shifting, kit.collate), (in_chunks, shifted), (on_logits, shifted)]
)
def test_a_wrong_shift_in_the_users_function_is_a_warning(tmp_path, mode, loss, collator):
    built = build(tmp_path, loss, collator, kit.model("gpt2"))
    assert found(kit.judged(built, mode)) == [("label-shift", "warning")]


def test_a_gradient_that_underflows_or_overflows_hides_no_target(tmp_path):
    def scaled(at_stop):
        def loss(model, inputs):
            hidden, targets = states(model, inputs)[:, :-1], inputs["labels"][:, 1:]
            scale = torch.where(targets == kit.EOS, at_stop, 0.1 ** (targets % 6))[..., None]
            value = Kernel.apply(hidden, model.lm_head.weight, targets, -100)
            value.grad_fn.gradients = value.grad_fn.gradients[0] * scale, value.grad_fn.gradients[1]
            return value

        return kit.train(build(tmp_path, loss, max_steps=6), on_error="warn", **PROBES)

    kit.quiet(scaled(0.0), "stop-token-not-trained")
    assert kit.loud(scaled(torch.inf)) == ["nonfinite-update"]


def test_a_loss_function_of_the_users_may_take_shifted_labels(tmp_path):
    net = kit.model()
    net.loss_function = lambda logits, labels, **_: Kernel.apply(logits, torch.eye(kit.VOCAB), labels, -100)
    kit.quiet(kit.train(build(tmp_path, None, shifted, net), **PROBES), "label-shift")


@pytest.mark.parametrize("sharded", [False, True])
def test_a_loss_of_another_kind_is_not_listed_as_checked(tmp_path, monkeypatch, sharded):
    if sharded:
        monkeypatch.setattr(LossTerms, "_readable_heads", lambda self: ())
    report = kit.train(build(tmp_path, distilling, max_steps=6), **PROBES)
    assert found(report) == [] and LABEL_RULES.isdisjoint(report.checked)
    assert {entry.rule for entry in report.skipped} >= LABEL_RULES


def test_trained_positions_are_used_if_the_head_cannot_be_read(tmp_path, monkeypatch):
    monkeypatch.setattr(LossTerms, "_readable_heads", lambda self: ())
    kit.quiet(kit.train(build(tmp_path, masking, unmasked), **PROBES), "padding-in-loss")
    assert found(kit.train(build(tmp_path, shifting, shifted), **PROBES)) == [("label-shift", "warning")]


def test_empty_labels_are_reported_if_the_loss_cannot_be_measured(tmp_path):
    class Hidden(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.randn(kit.VOCAB, 16))

        def forward(self, input_ids, labels):
            return {"loss": Kernel.apply(self.table[input_ids], self.table, labels, -100)}

    built = build(tmp_path, None, lambda rows: {key: empty(rows)[key] for key in ("input_ids", "labels")}, Hidden())
    assert ("nothing-supervised", "warning") in found(kit.train(built, **PROBES))


@pytest.mark.parametrize("loss", [None, the_models])
@pytest.mark.parametrize("label", [-1, kit.VOCAB])
def test_a_bad_label_never_reaches_a_librarys_kernel(tmp_path, loss, label):
    finding = kit.stopped(build(tmp_path, loss, with_label(label)), **PROBES)
    assert (finding.rule, finding.evidence["label"], Kernel.launched) == ("label-out-of-range", label, [])


def test_a_bad_label_in_the_users_function_is_a_warning_unless_that_ignores_it(tmp_path):
    report = kit.train(build(tmp_path, shifting, with_label(99)), **PROBES)
    assert ("label-out-of-range", "warning") in found(report) and report.verdict == "pass"

    def ignoring(model, inputs):
        return LibraryKernel.apply(states(model, inputs)[:, :-1], model.lm_head.weight, inputs["labels"][:, 1:], 99)

    marked = relabelled(lambda labels, ids: labels.masked_fill(labels < 0, 99))
    kit.quiet(kit.train(build(tmp_path, ignoring, marked), **PROBES), "label-out-of-range")


def test_a_bad_label_is_stopped_where_the_users_loss_picks_its_logit(tmp_path):
    def picking(model, inputs):
        scores, labels = model(inputs["input_ids"]).logits[0, :-1].log_softmax(-1), inputs["labels"][0, 1:]
        return -scores[torch.arange(len(labels)), labels.clamp(min=0)].mean()

    assert kit.stopped(build(tmp_path, picking, with_label(99)), **PROBES).rule == "label-out-of-range"
