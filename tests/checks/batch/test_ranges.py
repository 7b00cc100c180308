"""The rules about indices and shapes, live and in preflight."""

import pytest
import torch
import transformers as hf
from peft import LoraConfig, PromptTuningConfig, get_peft_model

import trainguard
from tests import kit
from tests.kit import VOCAB

IDS, POSITIONS, TYPES = "token-id-out-of-range", "position-out-of-range", "token-type-out-of-range"
LABELS, SHAPES, TOKENIZER = "label-out-of-range", "batch-shape-mismatch", "tokenizer-exceeds-embedding"


def caught(build, rule):
    """The fault crashes an unguarded run, and preflight and the live guard name the same rows."""
    with pytest.raises((IndexError, RuntimeError, ValueError)) as crash:
        build().train()
    assert not isinstance(crash.value, trainguard.TrainGuardError)
    report = trainguard.check(build())
    assert [finding.rule for finding in report.findings if finding.severity == "error"] == [rule], report
    finding = kit.stopped(build())
    assert finding.rule == rule
    assert len(finding.rows) > 1 or finding.rows == kit.only(report, rule).rows
    return finding


def reports(build):
    """Of a check, and of a guarded run that equals the unguarded one."""
    return trainguard.check(build()), kit.assert_unchanged(build)


def assert_passes(build, *rules):
    for report in reports(build):
        for rule in rules:
            kit.quiet(report, rule)


def with_id(value, row=11):
    data = kit.rows()
    data[row]["input_ids"][3] = value
    return data


def lora():
    return get_peft_model(kit.model(), LoraConfig(target_modules=["q_proj", "embed_tokens"], task_type="CAUSAL_LM"))


@pytest.mark.parametrize("net", [kit.model, kit.PlainLM, lora])
@pytest.mark.parametrize(("value", "cause"), [(VOCAB, "another model's tokenizer"), (-7, "negative")])
def test_a_bad_id_is_named(tmp_path, net, value, cause):
    finding = caught(lambda: kit.trainer(tmp_path, net(), with_id(value)), IDS)
    assert (finding.rows, finding.evidence["id"], finding.evidence["position"]) == ((11,), value, 3)
    assert cause in finding.message


def test_minus_100_as_padding(tmp_path):
    def collator(rows):
        labels = kit.collate(rows)["labels"]
        return {"input_ids": labels.clone(), "labels": labels}

    assert "pad_token_id" in caught(lambda: kit.trainer(tmp_path, collator=collator), IDS).fix


def test_an_added_token_and_the_resize_that_fixes_it(tmp_path):
    tokenizer = kit.tokenizer()
    tokenizer.add_tokens(["<tool>"])

    def build(rows=VOCAB):
        return kit.trainer(tmp_path, kit.model(vocab_size=rows), with_id(VOCAB), processing_class=tokenizer)

    finding = caught(build, IDS)
    assert "'<tool>'" in finding.message
    assert "not resized" in finding.message
    assert "'<tool>'" in kit.only(trainguard.check(build()), TOKENIZER).message
    assert_passes(lambda: build(VOCAB + 8), IDS, TOKENIZER)


def test_a_placeholder_that_is_swapped_out_hides_no_other_id(tmp_path):
    class Swaps(hf.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask, labels):
            swapped = input_ids == VOCAB + 5
            return super().forward(
                input_ids.masked_fill(swapped, 7), attention_mask, labels=labels.masked_fill(swapped, -100)
            )

    def build(bad=9):
        data = with_id(bad)
        for row in data:
            row["input_ids"][0] = VOCAB + 5
        return kit.trainer(tmp_path, Swaps(kit.model().config), data)

    assert_passes(build, IDS)
    assert caught(lambda: build(VOCAB + 1), IDS).evidence["id"] == VOCAB + 1


def test_the_models_image_placeholder_may_exceed_the_embedding(tmp_path):
    tokenizer = kit.tokenizer()
    tokenizer.add_tokens(["<image>"])
    assert_passes(lambda: kit.trainer(tmp_path, kit.model(image_token_id=VOCAB), processing_class=tokenizer), TOKENIZER)


def test_seq2seq_labels_become_decoder_inputs(tmp_path):
    def build(value):
        data = [
            {**a, "labels": b["input_ids"]} for a, b in zip(kit.rows(longest=60, seed=1), with_id(value), strict=True)
        ]
        net = kit.model("t5", hf.AutoModelForSeq2SeqLM)
        return kit.trainer(tmp_path, net, data, hf.DataCollatorForSeq2Seq(kit.tokenizer()))

    finding = caught(lambda: build(VOCAB), IDS)
    assert (finding.rows, finding.evidence["column"]) == ((11,), "labels")
    assert_passes(lambda: build(9), IDS)


def prompt_tuned():
    return get_peft_model(kit.model("gpt2"), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5))


@pytest.mark.parametrize(
    ("net", "room"),
    [
        (lambda: kit.model("gpt2"), 32),
        (lambda: kit.model("bert", is_decoder=True), 32),
        (lambda: kit.model("roberta", is_decoder=True), 31),
        (lambda: kit.model("opt", ffn_dim=32, word_embed_proj_dim=16), 32),
        (lambda: kit.model("gptj", rotary_dim=2), 32),
        (prompt_tuned, 27),
        (kit.PlainLM, 24),
    ],
)
def test_one_token_more_than_the_position_embedding_allows(tmp_path, net, room):
    def build(length):
        data = kit.rows()
        data[11] = kit.rows(1, length, length)[0]
        return kit.trainer(tmp_path, net(), data)

    finding = caught(lambda: build(room + 1), POSITIONS)
    assert finding.rows == (11,)
    assert f"max_length={room}" in finding.fix
    assert_passes(lambda: build(room), POSITIONS)


def test_rotary_and_restarting_positions_have_no_limit(tmp_path):
    assert_passes(lambda: kit.trainer(tmp_path, kit.model(max_position_embeddings=8)), POSITIONS)
    flatten = hf.DataCollatorWithFlattening()
    report = kit.train(kit.trainer(tmp_path, kit.model("gpt2", n_positions=12), collator=flatten))
    kit.quiet(report, POSITIONS)


def test_a_row_is_found_in_a_flattened_batch(tmp_path):
    finding = kit.stopped(kit.trainer(tmp_path, data=with_id(VOCAB), collator=hf.DataCollatorWithFlattening()))
    assert (finding.rows, finding.evidence["position"]) == ((11,), 3)


def test_token_types(tmp_path):
    def collator(rows):
        batch = kit.collate(rows)
        return {**batch, "token_type_ids": (batch["input_ids"] == 4).long() * 2}

    def build(kind, **config):
        return kit.trainer(tmp_path, kit.model(kind, is_decoder=True, **config), with_id(4), collator)

    assert caught(lambda: build("bert"), TYPES).rows == (11,)
    assert_passes(lambda: build("bert", type_vocab_size=3), TYPES)
    assert_passes(lambda: build("gpt2"), TYPES)


def classifier(folder, label, others=lambda i: i % 2, cls=hf.Trainer, **config):
    data = [{**row, "labels": label if i == 11 else others(i)} for i, row in enumerate(kit.rows())]
    net = kit.model("bert", hf.AutoModelForSequenceClassification, **config)
    return kit.trainer(folder, net, data, hf.DataCollatorWithPadding(kit.tokenizer()), cls=cls)


@pytest.mark.parametrize(("label", "fix"), [(2, "num_labels=3"), (-1, "-100")])
def test_a_class_beyond_the_head(tmp_path, label, fix):
    finding = caught(lambda: classifier(tmp_path, label), LABELS)
    assert finding.rows == (11,)
    assert fix in finding.fix


def test_labels_that_only_look_out_of_range(tmp_path):
    class Remaps(hf.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            labels = inputs.pop("labels")
            return torch.nn.functional.cross_entropy(model(**inputs).logits, labels.clamp(max=1))

    assert_passes(lambda: classifier(tmp_path, 2, num_labels=3), LABELS)
    assert_passes(lambda: classifier(tmp_path, -100), LABELS)
    assert_passes(lambda: classifier(tmp_path, 9, cls=Remaps), LABELS)


@pytest.mark.parametrize(
    ("label", "others", "config"),
    [
        (7.5, float, {"num_labels": 1}),
        ([1.0, 1.0], lambda i: [0.0, 1.0], {"problem_type": "multi_label_classification"}),
    ],
)
def test_float_labels_have_no_range(tmp_path, label, others, config):
    for report in reports(lambda: classifier(tmp_path, label, others, **config)):
        assert kit.loud(report) == []
        assert "integer labels" in {entry.rule: entry.reason for entry in report.not_applicable}[LABELS]


@pytest.mark.parametrize("net", [kit.model, kit.PlainLM])
@pytest.mark.parametrize(
    "damage",
    [
        lambda batch: {**batch, "labels": batch["labels"][:, 2:]},
        lambda batch: {**batch, "input_ids": batch["input_ids"].float()},
    ],
)
def test_shapes_that_disagree(tmp_path, net, damage):
    def build():
        return kit.trainer(tmp_path, net(), collator=lambda rows: damage(kit.collate(rows)))

    caught(build, SHAPES)


def test_a_handled_exception_is_left_out_of_the_message(tmp_path):
    class Fallback(kit.PlainLM):
        def forward(self, input_ids, attention_mask=None, labels=None):
            try:
                raise KeyError("handled")
            except KeyError:
                return super().forward(input_ids, attention_mask, labels)

    def short(rows):
        batch = kit.collate(rows)
        return {**batch, "labels": batch["labels"][:, 2:]}

    finding = kit.stopped(kit.trainer(tmp_path, Fallback(), collator=short))
    assert "Expected target size" in finding.message and "handled" not in finding.message


def test_empty_sequences_and_a_short_mask(tmp_path):
    def cut(*keys, end):
        return lambda rows: {k: v[:, :end] if k in keys else v for k, v in kit.collate(rows).items()}

    everything = cut("input_ids", "attention_mask", "labels", end=0)
    assert "empty" in kit.stopped(kit.trainer(tmp_path, collator=everything)).message
    assert "attention_mask has" in kit.stopped(kit.trainer(tmp_path, collator=cut("attention_mask", end=-1))).message


def test_shapes_that_only_look_wrong(tmp_path):
    def four_dimensional(rows):
        batch = kit.collate(rows)
        length = batch["input_ids"].shape[1]
        return {**batch, "attention_mask": torch.ones(len(rows), 1, length, length).tril().bool()}

    def choices(rows):
        batch = {key: value.view(2, 2, -1) for key, value in kit.padded(rows).items()}
        return {**batch, "labels": torch.tensor([0, 1])}

    assert_passes(lambda: kit.trainer(tmp_path, collator=four_dimensional), SHAPES)
    assert_passes(
        lambda: kit.trainer(tmp_path, kit.model("bert", hf.AutoModelForMultipleChoice, num_labels=1), collator=choices),
        SHAPES,
    )


def with_token_types(folder, faulty):
    def collator(rows):
        batch = kit.collate(rows)
        return {**batch, "token_type_ids": torch.full_like(batch["input_ids"], 2 * faulty)}

    return kit.trainer(folder, kit.model("bert", is_decoder=True), collator=collator)


def with_short_labels(folder, faulty):
    return kit.trainer(
        folder, collator=lambda rows: (batch := kit.collate(rows)) | {"labels": batch["labels"][:, faulty:]}
    )


BUILDERS = {
    IDS: lambda folder, faulty: kit.trainer(folder, data=with_id(VOCAB - 1 + faulty)),
    POSITIONS: lambda folder, faulty: kit.trainer(folder, kit.PlainLM(), kit.rows(4, 24 + faulty, 24 + faulty)),
    TYPES: with_token_types,
    LABELS: lambda folder, faulty: classifier(folder, 1 + faulty),
    SHAPES: with_short_labels,
    TOKENIZER: lambda folder, faulty: kit.trainer(
        folder,
        kit.model(vocab_size=VOCAB - faulty),
        [{"input_ids": [5, 6, 7, 2]}] * 4,
        processing_class=kit.tokenizer(),
    ),
}


@pytest.mark.quick
@pytest.mark.parametrize("rule", BUILDERS)
def test_each_rule_fires_alone_and_is_quiet_after_the_fix(tmp_path, rule):
    faulty, fixed = (BUILDERS[rule](tmp_path, each) for each in (1, 0))
    finding = (
        kit.only(kit.train(faulty, select=[rule]), rule) if rule == TOKENIZER else kit.stopped(faulty, select=[rule])
    )
    assert finding.rule == rule
    kit.quiet(kit.train(fixed, select=[rule]), rule)


def test_the_leak_rules_wait_for_a_label_error_to_be_fixed(tmp_path):
    data = [row | {"labels": 2} for row in kit.topics(24)]
    report = trainguard.check(kit.trainer(tmp_path, kit.classifier(num_labels=2), data, kit.labelled), ignore=[])
    reasons = {entry.rule: entry.reason for entry in report.skipped}
    assert reasons["cross-row-leak"] == reasons["forward-failed"]
    assert reasons["cross-row-leak"].startswith(f"fix {LABELS} first")
    assert "where: train rows such as " in repr(report)


def test_a_run_counts_its_tokens_in_the_words_of_a_check(tmp_path):
    for mode in ("check", "live"):
        built = kit.trainer(tmp_path / mode, kit.classifier(), kit.topics(8), kit.labelled)
        assert " tokens including padding" in repr(kit.judged(built, mode))
