"""A batch may hold several texts a row, each with its own `..._input_ids`, as those of sentence-transformers do."""

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

from tests import kit

ROW, WIDTH = 11, 12
RULES = {"token-id-out-of-range", "position-out-of-range", "token-type-out-of-range", "batch-shape-mismatch"}
KEYS = ("input_ids", "attention_mask", "token_type_ids")


class Pairs(nn.Module):
    """It names no token embedding, and joins both texts for one pass."""

    def __init__(self):
        super().__init__()
        self.encoder = kit.model("bert", hf.AutoModel, num_hidden_layers=1)

    def forward(self, **texts):
        width = max(column.shape[1] for key, column in texts.items() if key.endswith("input_ids"))
        joined = {key: torch.cat([widened(texts, side, key, width) for side in ("anchor", "other")]) for key in KEYS}
        anchors, others = self.encoder(**joined).pooler_output.chunk(2)
        return {"loss": F.cross_entropy(anchors @ others.T, torch.arange(len(anchors)))}


def widened(texts, side, key, width):
    return F.pad(texts[f"{side}_{key}"], (0, width - texts[f"{side}_input_ids"].shape[1]))


def build(folder, spoil=None, kind=Pairs):
    def collate(rows):
        batch = {}
        for side in ("anchor", "other"):
            text = kit.padded([row[side] for row in rows])
            text["token_type_ids"] = torch.zeros_like(text["input_ids"])
            batch |= {f"{side}_{key}": F.pad(column, (0, WIDTH - column.shape[1])) for key, column in text.items()}
        if spoil is not None and data[ROW] in rows:
            spoil(batch, rows.index(data[ROW]))
        return batch

    data = [{"anchor": anchor, "other": other} for anchor, other in zip(kit.rows(), kit.rows(seed=1), strict=True)]
    return kit.trainer(folder, kind(), data, collate, args={"remove_unused_columns": False})


def bad_token(batch, place):
    batch["other_input_ids"][place, 2] = 999


def bad_type(batch, place):
    batch["other_token_type_ids"][place, 2] = 2


def too_long(batch, place):
    batch |= {f"other_{key}": F.pad(batch[f"other_{key}"], (0, 30)) for key in KEYS}
    batch["other_input_ids"][place], batch["other_attention_mask"][place] = 7, 1


def short_mask(batch, place):
    batch["other_attention_mask"] = batch["other_attention_mask"][:, :-1]


def long_mask(batch, place):
    batch["other_attention_mask"] = F.pad(batch["other_attention_mask"], (0, 1))


def test_a_healthy_run_is_judged_and_left_alone(tmp_path):
    report = kit.assert_unchanged(lambda: build(tmp_path))
    assert set(report.checked) >= RULES
    assert report.coverage.tokens == 16 * 2 * WIDTH


@pytest.mark.parametrize(
    ("spoil", "rule"),
    [
        (bad_token, "token-id-out-of-range"),
        (bad_type, "token-type-out-of-range"),
        (too_long, "position-out-of-range"),
        (long_mask, "batch-shape-mismatch"),
    ],
)
def test_a_fault_is_named_with_its_row(tmp_path, spoil, rule):
    finding = kit.stopped(build(tmp_path, spoil))
    assert (finding.rule, finding.step > 1) == (rule, True)
    assert ROW in finding.rows if spoil is long_mask else tuple(finding.rows) == (ROW,)


def test_a_short_mask_that_the_model_pads_is_a_warning(tmp_path):
    class Padding(Pairs):
        def forward(self, **texts):
            mask = texts["other_attention_mask"]
            return super().forward(**texts | {"other_attention_mask": F.pad(mask, (0, WIDTH - mask.shape[1]))})

    finding = kit.only(kit.train(build(tmp_path, short_mask, Padding)), "batch-shape-mismatch")
    assert (finding.severity, ROW in finding.rows) == ("warning", True)
    kit.quiet(kit.train(build(tmp_path, long_mask, Padding)), "batch-shape-mismatch")
