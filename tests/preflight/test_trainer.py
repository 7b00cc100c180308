import itertools

import pytest
import torch
import transformers as hf

import trainguard
from tests import kit
from trainguard.compat.torch_.tensors import has_values
from trainguard.engine.run_folder import runs_of


def test_check_leaves_the_run_as_it_would_have_been(tmp_path):
    def run(checked):
        collator = hf.DataCollatorForLanguageModeling(kit.tokenizer(), mlm_probability=0.4, seed=3)
        net = kit.model("bert", hf.AutoModelForMaskedLM).eval()
        built = kit.trainer(tmp_path, net, collator=collator, eval_dataset={"a": kit.rows(5)})
        if checked:
            report = trainguard.check(built)
            assert (report.verdict, report.coverage.rows) == ("pass", 21)
            assert not net.training
            assert runs_of(tmp_path) == []
        built.train()
        return kit.outcome(built)

    assert run(True) == run(False)


def test_every_bad_row_of_every_split_is_listed(tmp_path):
    data = kit.rows(41)
    for row in (2, 40):
        data[row]["input_ids"][0] = 900 + row
    report = trainguard.check(kit.trainer(tmp_path, data=data, eval_dataset=data[:3]), ignore=["data"])
    assert [(finding.split, finding.rows, finding.step) for finding in report.findings] == [
        ("train", (2, 40), None),
        ("eval", (2,), None),
    ]


def test_an_endless_stream_gives_partial_coverage(tmp_path):
    report = trainguard.check(kit.trainer(tmp_path, data=kit.Stream(itertools.cycle(kit.rows()))), max_rows=10)
    assert (report.verdict, report.coverage.rows) == ("pass", 10)
    assert any("first 10" in entry.reason for entry in report.skipped)


def test_an_empty_data_set_fails(tmp_path):
    assert "empty" in kit.only(trainguard.check(kit.trainer(tmp_path, data=[])), "batch-build-failed").message


@pytest.mark.parametrize("faulty", [None, 7])
def test_a_deep_weightless_model_runs_each_kind_of_layer(tmp_path, faulty):
    net = kit.PlainLM()
    net.mixer = torch.nn.Sequential(*(kit.Mixer(2, "view" if i == faulty else "reshape") for i in range(12)))
    layers = list(net.mixer)
    built = kit.trainer(tmp_path, net)
    net.to("meta")
    report = trainguard.check(built)
    assert [finding.evidence["module"] for finding in report.findings] == (["mixer.7"] if faulty else [])
    assert list(net.mixer) == layers
    assert not any("forward" in vars(layer) for layer in layers)


def test_very_long_rows_are_traced_without_their_mask_in_memory(tmp_path):
    length = 1 << 17  # Two masks of this size take 34 GB.
    net = kit.model(max_position_embeddings=length)
    data = [{"input_ids": [5 + place % 59 for place in range(size)]} for size in (length, length - 5)]
    report = trainguard.check(kit.trainer(tmp_path, net, data))
    assert report.verdict == "pass"
    assert "noncontiguous-view" in report.checked and report.coverage.attention_reshapes > 0, report.skipped


@pytest.mark.parametrize("length", [2048, 16384])
def test_nothing_real_grows_with_the_square_of_the_length(tmp_path, length):
    def refuse_real_attention(module, args, kwargs):
        for tensor in (kwargs["hidden_states"], kwargs["attention_mask"]):
            assert tensor is None or max(tensor.shape) < length or not has_values(tensor)

    net = kit.model(max_position_embeddings=length)
    net.model.layers[0].self_attn.register_forward_pre_hook(refuse_real_attention, with_kwargs=True)
    report = trainguard.check(kit.trainer(tmp_path, net, [*kit.rows(3, length, length), *kit.rows(1)]))
    assert (report.verdict, report.findings) == ("pass", [])
    assert {"linear-shape-mismatch", "noncontiguous-view"} < set(report.checked)
