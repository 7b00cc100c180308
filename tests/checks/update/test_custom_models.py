"""Custom models and losses: what goes into the loss, what it trains, and what stays random."""

import copy

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

from tests import kit


class Classifier(nn.Module):
    def __init__(self, loss=F.cross_entropy, drops=lambda self: self.training, listed=False):
        super().__init__()
        self.body, self.loss, self.drops = kit.model("bert", hf.AutoModel), loss, drops
        self.heads = [nn.Linear(16, 3)] if listed else nn.ModuleList([nn.Linear(16, 3)])

    def forward(self, input_ids, attention_mask, labels):
        hidden = F.dropout(self.body(input_ids, attention_mask).pooler_output, 0.1, training=self.drops(self))
        logits = self.heads[0](hidden)
        return {"loss": self.loss(logits, labels), "logits": logits}


def job(folder, net, steps=6, **kwargs):
    return kit.trainer(folder, net, kit.topics(), kit.labelled, args={"max_steps": steps}, **kwargs)


LOSSES = {
    "softmax, cross-entropy": lambda x, y: F.cross_entropy(x.softmax(-1).view(-1, 3), y),
    "sigmoid, with logits": lambda x, y: F.binary_cross_entropy_with_logits(x.sigmoid(), F.one_hot(y, 3).float()),
    "softmax, nll": lambda x, y: F.nll_loss(x.softmax(-1), y),
}
CORRECT_LOSSES = {
    "plain": F.cross_entropy,
    "generalised": lambda x, y: (1 - (-F.nll_loss(x.softmax(-1), y, reduction="none")) ** 0.7).mean(),
    "log-softmax twice": lambda x, y: F.cross_entropy(x.log_softmax(-1), y),
    "soft targets": lambda x, y: F.cross_entropy(x, (x + F.one_hot(y, 3)).softmax(-1)),
    "sigmoid, without logits": lambda x, y: F.binary_cross_entropy(x.sigmoid(), F.one_hot(y, 3).float()),
}


QUICK = {("live", "softmax, cross-entropy"), ("live", "plain")}
CASES = [(mode, name) for mode in ("live", "check") for name in LOSSES | CORRECT_LOSSES]


@pytest.mark.parametrize(
    ("mode", "name"), [pytest.param(*case, marks=[pytest.mark.quick] * (case in QUICK)) for case in CASES]
)
def test_what_goes_into_the_loss(tmp_path, mode, name):
    report = kit.judged(job(tmp_path, Classifier((LOSSES | CORRECT_LOSSES)[name])), mode)
    assert (kit.loud(report), "softmax-twice" in report.checked) == (["softmax-twice"] * (name in LOSSES), True)


@pytest.mark.parametrize("mode", [pytest.param("live", marks=pytest.mark.quick), "check"])
def test_a_dropout_that_stays_on(tmp_path, mode):
    report = kit.judged(job(tmp_path, Classifier(drops=lambda self: True)), mode)
    assert kit.only(report, "train-mode-wrong").location.endswith(kit.line_of(Classifier.forward, "F.dropout"))
    kit.quiet(kit.judged(job(tmp_path, Classifier()), mode), "train-mode-wrong")


@pytest.mark.parametrize("width", [0, 1024])
def test_a_head_in_a_plain_list(tmp_path, width):
    net = Classifier(listed=True)
    if width:
        net.heads = [nn.Sequential(nn.Linear(16, width), nn.Linear(width, 16), *net.heads)]
    report = kit.train(job(tmp_path, net))
    assert "Linear (3, 16)" in kit.only(report, "optimizer-misses-parameters").evidence["names"]


class Distilling(hf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return self.loss(model, inputs)


@pytest.mark.parametrize("beside", ["teacher", "critic", "input"])
def test_other_leaves_of_the_loss_that_are_not_meant_to_train(tmp_path, beside):
    teacher, critic = kit.classifier(), nn.Linear(3, 1).eval()
    terms = {
        "teacher": lambda logits, inputs: F.mse_loss(logits, teacher(**inputs).logits),
        "critic": lambda logits, inputs: critic(logits).mean(),
        "input": lambda logits, inputs: (logits * torch.ones(3, requires_grad=True)).mean(),
    }
    built = job(tmp_path, kit.classifier(), cls=Distilling)
    built.loss = lambda model, inputs: (out := model(**inputs)).loss + terms[beside](out.logits, inputs)
    kit.quiet(kit.train(built), "optimizer-misses-parameters")


def test_a_loss_that_holds_an_earlier_copy_of_the_model(tmp_path):
    built = job(tmp_path, net := kit.classifier(), 17, cls=Distilling)
    stale = copy.deepcopy(net)
    built.loss = lambda model, inputs: stale(**inputs).loss
    report = kit.train(built)
    assert "another model or copy" in kit.only(report, "weights-not-updating").message


def test_one_small_block_that_gets_no_gradient(tmp_path):
    net = kit.model(vocab_size=4096)
    net.model.layers[0].register_forward_hook(
        lambda _, args, out: args[0] + (out[0] if type(out) is tuple else out).detach()
    )
    report = kit.train(kit.trainer(tmp_path, net, args={"max_steps": 17}))
    finding = kit.only(report, "weights-not-updating")
    assert (finding.severity, finding.evidence["share"] < 0.1) == ("warning", True)
