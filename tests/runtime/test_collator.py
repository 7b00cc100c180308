import pickle

import pytest
import torch
import transformers as hf
from torch.utils.data import DataLoader

from tests import kit
from trainguard import GuardedCollator, TrainGuardError


def test_it_forwards_attributes_and_pickles_without_the_weights():
    inner = hf.DataCollatorForLanguageModeling(kit.tokenizer(), mlm=False)
    collator = GuardedCollator(inner, model=kit.model(vocab_size=100_000))
    collator.pad_to_multiple_of = 16
    assert collator.tokenizer is inner.tokenizer
    assert collator(kit.rows())["labels"].shape == (16, 16)
    data = pickle.dumps(collator)
    assert len(data) < 50_000
    assert torch.equal(pickle.loads(data)(kit.rows())["labels"], inner(kit.rows())["labels"])


@pytest.mark.parametrize("workers", [0, 1])
def test_it_raises_from_any_loader(workers):
    data = kit.rows()
    data[5]["input_ids"][0] = 999
    loader = DataLoader(data, 4, collate_fn=GuardedCollator(kit.collate, model=kit.model()), num_workers=workers)
    with pytest.raises(TrainGuardError, match="Token id 999"):
        list(loader)


def test_positions_types_and_labels_are_judged_without_running_the_model():
    def call(net, length=8, **columns):
        return GuardedCollator(lambda rows: {**kit.padded(rows), **columns}, model=net)(kit.rows(2, length, length))

    roberta = kit.model("roberta", hf.AutoModelForSequenceClassification, type_vocab_size=1)
    call(roberta, 31, labels=torch.tensor([0, 1]))
    call(kit.model(max_position_embeddings=8), 40)
    call(kit.model("gpt2"), token_type_ids=torch.full((2, 8), 50))
    for rule, change in {
        "position": {"length": 32},
        "token-type": {"token_type_ids": torch.ones(2, 8).long()},
        "label": {"labels": torch.tensor([0, 2])},
    }.items():
        with pytest.raises(TrainGuardError, match=f"{rule}-out-of-range"):
            call(roberta, **change)


def test_it_protects_rows_that_the_caller_keeps(caplog):
    def appends(rows):
        for row in rows:
            row["input_ids"].append(7)
        return kit.collate(rows)

    list(DataLoader(kit.Stream(kit.rows(1)[0] for _ in range(8)), 4, collate_fn=GuardedCollator(appends)))
    assert "collator-mutates-data" not in caplog.text
    data = kit.rows()
    list(DataLoader(data, 4, collate_fn=GuardedCollator(appends)))
    assert data == kit.rows()
    assert caplog.text.count("collator-mutates-data") == 1


def test_under_the_callback_it_only_calls_the_collator(tmp_path):
    data = kit.rows()
    data[5]["input_ids"][0] = 999
    net = kit.model()
    finding = kit.stopped(kit.trainer(tmp_path, net, data, GuardedCollator(kit.collate, model=net)))
    assert (finding.rule, finding.rows, finding.count) == ("token-id-out-of-range", (5,), 1)
