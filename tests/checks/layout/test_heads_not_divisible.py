from types import SimpleNamespace

import pytest
from torch import nn

import trainguard
from tests import kit

RULE = "heads-not-divisible"


def test_kv_heads_that_do_not_divide_stop_the_run_before_its_first_batch(tmp_path):
    with pytest.raises(RuntimeError):
        kit.trainer(tmp_path, kit.model(num_key_value_heads=3)).train()
    finding = kit.stopped(kit.trainer(tmp_path, kit.model(num_key_value_heads=3)))
    assert (finding.rule, finding.step, finding.location) == ("heads-not-divisible", None, "model.layers.0.self_attn")
    assert "4 query heads" in finding.message and finding.fix.endswith("1, 2, 4")
    assert kit.loud(trainguard.check(kit.trainer(tmp_path, kit.model(num_key_value_heads=3)))) == [finding.rule]


@pytest.mark.quick
def test_a_hidden_size_that_is_not_divisible(tmp_path):
    net = kit.PlainLM()
    net.attention = nn.Module()
    net.attention.num_heads, net.attention.head_dim, net.attention.qkv = 3, 16 // 3, nn.Linear(16, 48)
    assert "16 cannot be split into 3 heads" in kit.stopped(kit.trainer(tmp_path, net)).message
    kit.quiet(kit.train(kit.trainer(tmp_path)), RULE)


def test_a_model_without_attention_heads_is_not_applicable(tmp_path):
    report = kit.train(kit.trainer(tmp_path, kit.PlainLM()))
    assert "attention heads" in {entry.rule: entry.reason for entry in report.not_applicable}[RULE]


@pytest.mark.parametrize(("size", "rules"), [(2, []), (4, ["heads-not-divisible"])])
def test_preflight_reads_the_planned_tensor_parallel_size(tmp_path, size, rules):
    built = kit.trainer(tmp_path)
    built.args.parallelism_config = SimpleNamespace(tp_size=size)
    report = trainguard.check(built)
    assert (kit.loud(report), RULE in report.checked) == (rules, True)


def test_an_explicit_head_size_is_quiet(tmp_path):
    def build():
        return kit.trainer(tmp_path, kit.model("qwen3", num_attention_heads=6, num_key_value_heads=3, head_dim=4))

    kit.quiet(kit.assert_unchanged(build), RULE)
