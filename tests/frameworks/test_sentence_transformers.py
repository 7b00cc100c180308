"""sentence-transformers puts each text column's name before `input_ids`, `attention_mask` and `token_type_ids`."""

import pytest
import torch
import transformers as hf
from datasets import Dataset

import trainguard
from tests import kit

pytestmark = pytest.mark.frameworks
st = pytest.importorskip("sentence_transformers")

ROW = 11
RULES = {"token-id-out-of-range", "position-out-of-range", "token-type-out-of-range", "batch-shape-mismatch"}


def build(folder, spoil=None, loss="MultipleNegativesRankingLoss"):
    """`spoil` is given the batch that holds row 11, and that row's place in it."""
    kit.model("bert", hf.AutoModel).save_pretrained(folder / "bert")
    tokenizer = kit.tokenizer()
    tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    tokenizer.init_kwargs["model_input_names"] = tokenizer.model_input_names
    tokenizer.save_pretrained(folder / "bert")
    net = st.SentenceTransformer(str(folder / "bert"), device="cpu")
    # The loss joins the last two columns for one pass.
    data = Dataset.from_dict({"anchor": kit.texts(), "positive": kit.texts(seed=1), "negative": kit.texts(seed=2)})
    args = kit.arguments(folder / "run", st.SentenceTransformerTrainingArguments, save_strategy="steps", save_steps=4)
    built = st.SentenceTransformerTrainer(net, args, data, loss=getattr(st.sentence_transformer.losses, loss)(net))
    built.remove_callback(hf.PrinterCallback)
    if spoil is not None:

        class Spoiling(type(built.data_collator)):
            def __call__(self, rows):
                batch, anchors = super().__call__(rows), [row["anchor"] for row in rows]
                if data[ROW]["anchor"] in anchors:
                    spoil(batch, anchors.index(data[ROW]["anchor"]))
                return batch

        built.data_collator.__class__ = Spoiling
    return built


@pytest.mark.parametrize("loss", ["MultipleNegativesRankingLoss", "CachedMultipleNegativesRankingLoss"])
def test_a_healthy_run_is_unchanged(tmp_path, loss):
    live = kit.assert_unchanged(lambda: build(tmp_path, loss=loss))
    checked = trainguard.check(build(tmp_path, loss=loss))
    for report in (live, checked):
        assert (report.verdict, kit.loud(report)) == ("pass", [])
        assert set(report.checked) >= RULES
        assert report.coverage.tokens >= sum(len(text.split()) for text in kit.texts() + kit.texts(seed=1))


def bad_token(batch, place):
    batch["positive_input_ids"][place, 2] = 999


def bad_type(batch, place):
    batch["positive_token_type_ids"][place, 2] = 2


def too_long(batch, place):
    for key in ("input_ids", "attention_mask", "token_type_ids"):
        batch[f"positive_{key}"] = torch.nn.functional.pad(batch[f"positive_{key}"], (0, 40))
    batch["positive_input_ids"][place], batch["positive_attention_mask"][place] = 7, 1


def short_mask(batch, place):
    batch["positive_attention_mask"] = batch["positive_attention_mask"][:, :-1]


@kit.both_ways
@pytest.mark.parametrize(
    ("spoil", "rule"),
    [
        (bad_token, "token-id-out-of-range"),
        (bad_type, "token-type-out-of-range"),
        (too_long, "position-out-of-range"),
        (short_mask, "batch-shape-mismatch"),
    ],
)
def test_a_fault_in_a_prefixed_column(tmp_path, spoil, rule, mode):
    built, severity = build(tmp_path, spoil), "warning" if spoil is short_mask else "error"
    if (mode, severity) == ("live", "error"):
        finding = kit.stopped(built)
    else:
        report = kit.judged(built, mode)
        assert kit.loud(report) == [rule]
        finding = kit.only(report, rule)
    assert (finding.rule, finding.severity) == (rule, severity)
    assert ROW in finding.rows if spoil is short_mask else tuple(finding.rows) == (ROW,)
