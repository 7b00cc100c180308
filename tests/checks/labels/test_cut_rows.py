"""One rank's shard of the rows under sequence parallelism. Several ranks are in tests/distributed."""

import pytest
import torch

from tests import kit

LENGTH = 32


def build(folder, prompts, shard, steps=10):
    data = [row | {"prompt": prompts[i % len(prompts)]} for i, row in enumerate(kit.rows(64, LENGTH, LENGTH))]

    def collate(rows):
        ids = torch.tensor([row["input_ids"] for row in rows])
        places = torch.arange(LENGTH).expand_as(ids)
        labels = ids.masked_fill(places < torch.tensor([[row["prompt"]] for row in rows]), -100)
        shifted = torch.nn.functional.pad(labels, (0, 1), value=-100)[:, 1:]
        batch = {"input_ids": ids, "position_ids": places, "shift_labels": shifted, "labels": shifted}
        return {key: value[:, shard].clone() for key, value in batch.items()}

    args = {"max_steps": steps, "remove_unused_columns": False}
    built = kit.trainer(folder, data=data, collator=collate, processing_class=kit.tokenizer(), args=args)
    built._get_train_sampler = torch.utils.data.SequentialSampler
    return built


@pytest.mark.parametrize("shard", [slice(16), slice(8, 16), slice(16, None)])
def test_shards_that_are_all_prompt_or_have_no_end_are_quiet(tmp_path, shard):
    """The first batch has no target in its first half."""
    report = kit.assert_unchanged(lambda: build(tmp_path, [20, 24, 18, 22, 10, 12, 24, 9], shard))
    skipped = {entry.rule for entry in report.skipped}
    assert "nothing-supervised" in report.checked
    assert ("stop-token-not-trained" in skipped) == (shard.stop == 16)


def test_shards_that_never_have_a_target_are_reported(tmp_path):
    finding = kit.only(kit.train(build(tmp_path, [LENGTH], slice(16, None))), "nothing-supervised")
    assert (finding.step, finding.evidence) == (4, {"rows": 16, "empty": 16})


def test_whole_rows_with_shifted_labels_are_judged_one_by_one(tmp_path):
    finding = kit.only(kit.train(build(tmp_path, [8, LENGTH], slice(None))), "nothing-supervised")
    assert finding.evidence["empty"] == finding.evidence["rows"] / 2
