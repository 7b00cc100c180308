"""Targets are followed where the model computes logits for some positions only, and the labels are cut to match."""

import pytest
import torch
import transformers as hf
from torch.nn import functional as F

from tests import kit
from trainguard.compat.transformers_ import weightless

PROMPT = 4
LABEL_RULES = {"label-shift", "padding-in-loss", "nothing-supervised", "stop-token-not-trained"}


def by_count(batch):
    keep = batch["labels"].shape[1] - int((batch["labels"] != -100).any(0).int().argmax()) + 1
    return {**batch, "labels": batch["labels"][:, -keep:], "logits_to_keep": keep}


def by_mask(batch):
    trained = (batch["labels"] != -100).any(0)
    labels = F.pad(batch["labels"][:, trained], (1, 0), value=-100)
    return {**batch, "labels": labels, "logits_to_keep": F.pad(trained[1:], (0, 1), value=True)}


def by_index(batch):
    cut = by_mask(batch)
    return {**cut, "logits_to_keep": cut["logits_to_keep"].nonzero().flatten()}


def build(folder, shorten, *, stops=True, in_collator=False, weights=True):
    """The head is frozen, which makes torch multiply a slice in another way."""

    class Shortening(hf.Trainer):
        def _prepare_inputs(self, inputs):
            return shorten(super()._prepare_inputs(inputs))

    def collate(rows):
        batch = kit.collate(rows)
        batch["labels"][:, :PROMPT] = -100
        if not stops:
            batch["labels"][batch["labels"] == kit.EOS] = -100
        return shorten(batch) if in_collator else batch

    net = kit.model(num_hidden_layers=1)
    net = net if weights else weightless.model(hf.AutoModelForCausalLM, net.config)
    net.lm_head.requires_grad_(False)
    cls = hf.Trainer if in_collator else Shortening if weights else weightless.for_checking(Shortening)
    return kit.trainer(folder, net, kit.rows(16, 9, 12), collate, cls=cls, processing_class=kit.tokenizer())


@pytest.mark.parametrize(("shorten", "mode"), [(by_count, "live"), (by_mask, "live"), (by_mask, "check")])
def test_an_untrained_stop_token_is_found(tmp_path, shorten, mode):
    if shorten is not by_count and not hasattr(torch._C._autograd.SavedTensor, "unpack_hook"):
        pytest.skip("this torch does not tell whether a saved index can be read")
    assert kit.loud(kit.judged(build(tmp_path, shorten, stops=False, weights=mode == "live"), mode)) == [
        "stop-token-not-trained"
    ]
    fixed = kit.judged(build(tmp_path, shorten, weights=mode == "live"), mode)
    assert kit.loud(fixed) == []
    assert set(fixed.checked) >= LABEL_RULES


def test_logits_that_are_kept_one_place_too_early_are_a_wrong_shift(tmp_path):
    if not hasattr(torch._C._autograd.SavedTensor, "unpack_hook"):
        pytest.skip("this torch does not tell whether a saved index can be read")

    def too_early(batch):
        cut = by_index(batch)
        return {**cut, "logits_to_keep": cut["logits_to_keep"] - 1}

    assert kit.only(kit.judged(build(tmp_path, too_early), "check"), "label-shift").severity == "warning"


def test_a_collator_may_cut_the_labels(tmp_path):
    report = kit.assert_unchanged(lambda: build(tmp_path, by_count, in_collator=True))
    assert set(report.checked) >= {"batch-shape-mismatch", *LABEL_RULES}
    faulty = kit.train(build(tmp_path, by_count, stops=False, in_collator=True))
    assert kit.loud(faulty) == ["stop-token-not-trained"]
