"""The rules that read a batch's tokens and targets: each fault live and in preflight, its fix, its look-alikes."""

import datasets
import pytest
import torch
import transformers as hf
import trl
from torch.nn.functional import cross_entropy

import trainguard
from tests import kit
from tests.checks.labels.runs import fires, only_the_faulty_run_is_reported, passes
from tests.kit import BOS, EOS, PAD


def build(folder, change=None, data=None, net=None, tokenizer=None, **kwargs):
    def collator(rows):
        batch = kit.collate(rows)
        return {
            key: value for key, value in {**batch, **(change(batch) if change else {})}.items() if value is not None
        }

    kwargs.setdefault("collator", collator)
    return kit.trainer(folder, net() if net else None, data, processing_class=tokenizer or kit.tokenizer(), **kwargs)


def masked(batch, where):
    return {"labels": batch["labels"].masked_fill(where, -100)}


def prompt(batch):
    return masked(batch, torch.arange(batch["labels"].shape[1]) < 3)


def test_no_target_at_all(tmp_path):
    def make(**args):
        return build(tmp_path, lambda batch: masked(batch, torch.tensor(True)), **args)

    silent = make()
    silent.train()
    assert kit.outcome(silent)[0] == kit.outcome(make())[0]
    assert "ends in 'w" in fires("nothing-supervised", make).message
    assert trainguard.check(make()).verdict == "fail"
    assert kit.stopped(make(args={"max_steps": 6})).step == 4


@pytest.mark.parametrize(("every", "alarms"), [(3, ["nothing-supervised"]), (64, [])])
def test_a_share_of_empty_rows_and_a_single_one(tmp_path, every, alarms):
    data = kit.rows(64)
    for row in data[::every]:
        row["input_ids"][0] = 4
    built = build(tmp_path, lambda batch: masked(batch, batch["input_ids"][:, :1] == 4), data)
    report = trainguard.check(built)
    assert (kit.loud(report), "nothing-supervised" in report.checked) == (alarms, True)


def test_mlm_on_short_rows(tmp_path):
    collator = hf.DataCollatorForLanguageModeling(kit.tokenizer())
    bert = lambda: kit.model("bert", hf.AutoModelForMaskedLM)  # noqa: E731
    built = build(tmp_path, data=kit.rows(200, 3, 5), net=bert, collator=collator)
    kit.quiet(trainguard.check(built), "nothing-supervised")


def test_a_stop_token_that_is_also_the_pad_token(tmp_path):
    def make(pad, data=None):
        tokenizer = kit.tokenizer(pad_token=pad)
        collator = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        assert (EOS in collator(kit.rows())["labels"]) == (pad != "</s>")
        return build(tmp_path, data=data, tokenizer=tokenizer, collator=collator)

    assert "</s>" in fires("stop-token-not-trained", lambda: make("</s>")).evidence["text"]
    passes("stop-token-not-trained", lambda: make("<pad>"))
    stream = [token for row in kit.rows(40) for token in row["input_ids"]]
    passes(
        "stop-token-not-trained", lambda: make("</s>", [{"input_ids": stream[i : i + 16]} for i in range(0, 256, 16)])
    )


def test_sft_trains_a_stop_token_that_is_also_the_pad_token(tmp_path):
    data = datasets.Dataset.from_dict({"text": [f"{text} " for text in kit.texts()]})
    tokenizer = kit.tokenizer(pad_token="</s>")
    passes(
        "stop-token-not-trained",
        lambda: trl.SFTTrainer(kit.model(), kit.arguments(tmp_path, trl.SFTConfig), None, data, None, tokenizer),
    )


def test_answers_without_a_stop_token(tmp_path):
    unfinished = [{"input_ids": row["input_ids"][:-1]} for row in kit.rows(shortest=7, longest=20)]
    assert "Append" in fires("stop-token-not-trained", lambda: build(tmp_path, prompt, unfinished)).fix
    passes("stop-token-not-trained", lambda: build(tmp_path, prompt))
    passes("stop-token-not-trained", lambda: build(tmp_path, data=unfinished))


def test_the_chat_templates_end_of_turn_is_a_stop_token(tmp_path):
    tokenizer = kit.tokenizer()
    tokenizer.chat_template = "{% for m in messages %}w5 {{ m.content }} <mask> w6 {% endfor %}"
    data = [{"input_ids": [*row["input_ids"][:-1], kit.MASK, 6]} for row in kit.rows(shortest=7)]

    def job():
        built = build(tmp_path, prompt, data, tokenizer=tokenizer)
        built.model.generation_config.eos_token_id = [kit.EOS, kit.MASK]
        return built

    passes("stop-token-not-trained", job)


def shifted(batch):
    return {"labels": torch.nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=-100)}


class Unshifted(hf.Trainer):
    def compute_loss(self, model, inputs, **kwargs):
        labels = inputs.pop("labels")
        return cross_entropy(model(**inputs).logits.transpose(1, 2), labels)


class Renamed(hf.LlamaForCausalLM):
    pass


def unshifted_loss(outputs, labels, **kwargs):
    return cross_entropy(outputs.logits.transpose(1, 2), labels)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"change": shifted}, "twice"),
        ({"change": shifted, "net": kit.PlainLM}, "twice"),
        ({"cls": Unshifted}, "not shifted"),
        ({"compute_loss_func": unshifted_loss}, "not shifted"),
        ({"net": lambda: Renamed(kit.model().config), "args": {"label_smoothing_factor": 0.1}}, "not shifted"),
        ({"change": shifted, "args": {"torch_compile": True, "torch_compile_backend": "eager"}}, "twice"),
    ],
)
def test_a_wrong_shift(tmp_path, settings, words):
    assert words in fires("label-shift", lambda: build(tmp_path, **settings)).message


def test_without_a_shift_the_model_learns_to_copy(tmp_path):
    built = build(tmp_path, cls=Unshifted, args={"max_steps": 60, "learning_rate": 3e-2})
    built.train()
    batch = kit.collate(kit.rows(seed=9))
    guesses = built.model(batch["input_ids"]).logits.argmax(-1)
    assert (guesses == batch["input_ids"])[batch["labels"] >= 0].float().mean() > 0.7


@pytest.mark.parametrize(
    "settings",
    [
        {"change": shifted, "cls": Unshifted},
        {"change": lambda batch: {"shift_labels": shifted(batch)["labels"]}},
        {"args": {"label_smoothing_factor": 0.1}},
    ],
)
def test_a_single_shift_in_the_collator_or_the_loss(tmp_path, settings):
    passes("label-shift", lambda: build(tmp_path, **settings))


def unmasked(batch):
    return {"labels": batch["input_ids"].clone()}


def test_padding_in_the_loss(tmp_path):
    class LeavesPaddingOut(hf.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            labels = inputs.pop("labels")[:, 1:]
            return cross_entropy(model(**inputs).logits[:, :-1].transpose(1, 2), labels, ignore_index=PAD)

    batch, net = kit.collate(kit.rows()), kit.model().eval()
    assert net(**batch).loss != net(**batch | unmasked(batch)).loss
    assert "<pad>" in fires("padding-in-loss", lambda: build(tmp_path, unmasked)).message
    fires("padding-in-loss", lambda: build(tmp_path, lambda batch: unmasked(batch) | {"attention_mask": None}))
    fires("padding-in-loss", lambda: build(tmp_path, unmasked, net=lambda: kit.model("t5", hf.AutoModelForSeq2SeqLM)))
    passes("padding-in-loss", lambda: build(tmp_path, unmasked, cls=LeavesPaddingOut))


def test_labels_made_inside_the_loss_are_judged_too(tmp_path):
    class OwnLabels(hf.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            return model(**inputs, labels=inputs["input_ids"].clone()).loss

    finding = kit.only(kit.train(build(tmp_path, collator=kit.padded, cls=OwnLabels)), "padding-in-loss")
    assert finding.step == 1


def test_two_bos_tokens(tmp_path):
    def starting(count):
        return [{"input_ids": [BOS] * count + row["input_ids"]} for row in kit.rows()]

    assert "<s> <s>" in fires("double-bos", lambda: build(tmp_path, data=starting(2))).message
    passes("double-bos", lambda: build(tmp_path, data=starting(1)))
    tokenizer = kit.tokenizer(pad_token="<s>", padding_side="left")
    collator = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    passes("double-bos", lambda: build(tmp_path, data=starting(1), tokenizer=tokenizer, collator=collator))


def left_padded(batch):
    shifts = (batch["input_ids"] == PAD).sum(1).tolist()
    return {key: torch.stack([row.roll(n) for row, n in zip(rows, shifts, strict=True)]) for key, rows in batch.items()}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda batch: {"attention_mask": 1 - batch["attention_mask"]}, "inverted"),
        (lambda batch: prompt(batch) | {"attention_mask": (prompt(batch)["labels"] != -100).long()}, "not padding"),
        (lambda batch: left_padded(batch) | {"attention_mask": None}, "no attention mask"),
        (lambda batch: left_padded(batch) | {"attention_mask": torch.ones_like(batch["labels"])}, "all ones"),
    ],
)
def test_a_wrong_mask(tmp_path, change, words):
    batch, net = kit.collate(kit.rows()), kit.model().eval()
    assert net(**batch).loss != net(**batch | change(batch)).loss
    assert words in fires("attention-mask-wrong", lambda: build(tmp_path, change)).message


def test_a_mask_from_the_pad_id_hides_the_end_of_a_turn(tmp_path):
    tokenizer = kit.tokenizer(pad_token="</s>")
    data = [{"input_ids": [7, 8, EOS, *row["input_ids"]]} for row in kit.rows(16, 8, 8)]
    change = lambda batch: {"attention_mask": (batch["input_ids"] != EOS).long()}  # noqa: E731
    assert (
        "stop tokens"
        in fires("attention-mask-wrong", lambda: build(tmp_path, change, data, tokenizer=tokenizer)).message
    )


def test_right_padding_needs_a_mask_only_in_an_encoder(tmp_path):
    def no_mask(batch):
        return {"attention_mask": None}

    passes("attention-mask-wrong", lambda: build(tmp_path, no_mask))
    passes("attention-mask-wrong", lambda: build(tmp_path, left_padded))
    fires(
        "attention-mask-wrong", lambda: build(tmp_path, no_mask, net=lambda: kit.model("bert", hf.AutoModelForMaskedLM))
    )


@pytest.mark.quick
@pytest.mark.parametrize(
    ("rule", "fault"),
    [
        ("nothing-supervised", lambda batch: masked(batch, torch.tensor(True))),
        ("stop-token-not-trained", lambda batch: masked(batch, batch["input_ids"] == EOS)),
        ("label-shift", shifted),
        ("padding-in-loss", unmasked),
        ("double-bos", lambda batch: {"input_ids": batch["input_ids"].index_fill(1, torch.arange(2), BOS)}),
        ("attention-mask-wrong", lambda batch: {"attention_mask": 1 - batch["attention_mask"]}),
    ],
)
def test_each_rule_alone(tmp_path, rule, fault):
    only_the_faulty_run_is_reported(rule, build(tmp_path, fault), build(tmp_path))
