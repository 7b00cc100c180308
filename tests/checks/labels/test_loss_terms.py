"""The targets are read from the real loss, whatever it is made of."""

import pytest
import torch
import transformers as hf
from torch.nn import functional as F

import trainguard
from tests import kit

LEAKS = ["cross-row-leak", "future-token-leak", "packed-sample-leak", "padding-leak", "reshape-mixes-axes"]


def entropy(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def masked_in_the_loss(model, ids, shift):
    targets = ids.masked_fill(ids == kit.PAD, -100)
    return entropy(model(input_ids=ids).logits[:, :-shift], targets[:, shift:])


def with_a_regulariser(model, ids, shift):
    logits = model(input_ids=ids).logits
    uniform = torch.full_like(logits, 1 / kit.VOCAB)
    penalty = F.kl_div(logits.log_softmax(-1), uniform, reduction="batchmean") + logits.logsumexp(-1).square().mean()
    return entropy(logits[:, :-shift], ids.masked_fill(ids == kit.PAD, -100)[:, shift:]) + 0.1 * penalty


def shortened_logits(model, ids, shift):
    logits = model(input_ids=ids, logits_to_keep=8).logits
    return entropy(logits[:, :-shift], ids.masked_fill(ids == kit.PAD, -100)[:, shift - 8 :])


def in_chunks(model, ids, shift):
    logits, targets = model(input_ids=ids).logits[:, :-shift], ids.masked_fill(ids == kit.PAD, -100)[:, shift:]
    return sum(map(entropy, logits.chunk(2, 1), targets.chunk(2, 1))) / 2


def gathered(model, ids, shift):
    scores = model(input_ids=ids).logits[:, :-shift].log_softmax(-1).gather(-1, ids[:, shift:, None]).squeeze(-1)
    return -scores[ids[:, shift:] != kit.PAD].mean()


def masked_diffusion(model, ids):
    noised = (torch.rand(ids.shape) < 0.6) & (ids != kit.PAD)
    return F.cross_entropy(model(input_ids=ids.masked_fill(noised, kit.MASK)).logits[noised], ids[noised])


def a_head_that_looks_further(model, ids):
    outputs, targets = model(input_ids=ids, output_hidden_states=True), ids.masked_fill(ids == kit.PAD, -100)
    further = model.further(outputs.hidden_states[-1])
    return entropy(outputs.logits[:, :-1], targets[:, 1:]) + entropy(further[:, :-2], targets[:, 2:])


def build(folder, loss, *args):
    class Own(hf.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            return loss(model, inputs["input_ids"], *args)

    def unmasked(rows):
        batch = kit.padded(rows)
        return {**batch, "labels": batch["input_ids"].clone()}

    net = kit.model()
    if loss is a_head_that_looks_further:
        net.further = torch.nn.Linear(16, kit.VOCAB)
    data = kit.rows(16, 10, 12)
    return kit.trainer(folder, net, data, unmasked, cls=Own, processing_class=kit.tokenizer())


def assert_checked_and_unchanged(build, also=("padding-in-loss",)):
    report = kit.assert_unchanged(build)
    assert {"label-shift", *also} <= set(report.checked)


@pytest.mark.parametrize("loss", [masked_in_the_loss, with_a_regulariser, shortened_logits, in_chunks, gathered])
def test_one_shift_is_quiet_and_two_are_a_warning(tmp_path, loss):
    assert_checked_and_unchanged(lambda: build(tmp_path, loss, 1))
    finding = kit.only(kit.train(build(tmp_path, loss, 2)), "label-shift")
    assert (finding.severity, "shifted twice" in finding.message) == ("warning", True)


@pytest.mark.parametrize("loss", [masked_diffusion, a_head_that_looks_further])
def test_other_objectives_are_quiet(tmp_path, loss):
    if loss is masked_diffusion and not hasattr(torch._C._autograd.SavedTensor, "unpack_hook"):
        pytest.skip("this torch does not tell whether a saved index can be read")
    assert_checked_and_unchanged(lambda: build(tmp_path, loss), also=())


def test_one_word_answers_that_are_shifted_twice_draw_no_other_finding(tmp_path):
    def collate(rows):
        batch = kit.collate(rows)
        labels = torch.full_like(batch["labels"], -100)
        for row, length in enumerate(batch["attention_mask"].sum(1).tolist()):
            labels[row, length - 3 : length - 1] = batch["input_ids"][row, length - 2 : length]
        return batch | {"labels": labels}

    args = {"per_device_train_batch_size": 2}
    built = kit.trainer(tmp_path, None, kit.rows(64), collator=collate, args=args, processing_class=kit.tokenizer())
    assert kit.loud(trainguard.check(built)) == ["label-shift"]


def test_a_check_follows_the_loss_of_a_model_with_a_large_vocabulary(tmp_path):
    class Own(hf.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            return masked_in_the_loss(model, inputs["input_ids"], 2)

    net = kit.model(vocab_size=150_000, hidden_size=128, num_hidden_layers=1, tie_word_embeddings=True)
    built = kit.trainer(tmp_path, net, kit.rows(4, 40, 48), cls=Own)
    assert "shifted twice" in kit.only(trainguard.check(built, ignore=LEAKS), "label-shift").message


class AddedHead(torch.nn.Module):
    """A head on top of a language model, as Medusa has."""

    def __init__(self, shift, auto=hf.AutoModelForCausalLM, frozen=True, shared=False):
        super().__init__()
        self.base, self.shift, self.shared = kit.model(auto=auto).requires_grad_(not frozen), shift, shared
        self.head = torch.nn.Linear(16, 16 if shared else kit.VOCAB)

    def forward(self, input_ids, attention_mask, labels):
        logits = self.head(self.base.base_model(input_ids, attention_mask=attention_mask)[0])
        logits = self.base.lm_head(logits) if self.shared else logits
        return {"loss": entropy(logits[:, : logits.shape[1] - self.shift], labels[:, self.shift :])}


def with_head(folder, net, lead=0):
    def collator(rows):
        batch = kit.collate(rows)
        return batch | {"labels": F.pad(batch["labels"][:, lead:], (0, lead), value=-100)}

    return kit.trainer(folder, net, collator=collator, processing_class=kit.tokenizer())


@kit.both_ways
@pytest.mark.parametrize(
    ("options", "lead"),
    [
        ({"shift": 2}, 0),
        ({"shift": 0}, 2),
        ({"shift": 2, "auto": hf.AutoModel}, 0),
        ({"shift": 2, "shared": True}, 0),
    ],
)
def test_an_added_head_may_look_further_ahead(tmp_path, mode, options, lead):
    report = kit.judged(with_head(tmp_path, AddedHead(**options), lead), mode)
    assert kit.loud(report) == []
    assert "label-shift" in report.checked or (mode, options.get("auto")) == ("check", hf.AutoModel)


@pytest.mark.parametrize(
    ("options", "lead"),
    [({"shift": 1}, 1), ({"shift": 2, "shared": True, "frozen": False}, 0)],
)
def test_a_double_shift_in_a_wrapped_model_is_the_only_warning(tmp_path, options, lead):
    report = kit.train(with_head(tmp_path, AddedHead(**options), lead))
    assert kit.loud(report) == ["label-shift"]
    assert "shifted twice" in kit.only(report, "label-shift").message
