"""One firing and one quiet real run of each config rule. `tests/preflight/` has the whole `check` command."""

import pytest
from transformers import TrainingArguments

from tests import kit
from trainguard.checks.config.readers.keys import check_keys, is_typo
from trainguard.checks.config.readers.launch import read_recipe
from trainguard.checks.config.readers.read import read_config
from trainguard.core.settings import resolve
from trainguard.engine.reporter import Reporter

pytestmark = pytest.mark.quick


def checked(path, text, rule):
    path.write_text(text)
    config, reporter = read_config(path), Reporter(resolve(select=[rule]))
    training = check_keys(config, [TrainingArguments], reporter, reader="Trainer")
    reporter.emit(read_recipe(config, training, None, reporter, launches=False))
    return reporter.report


@pytest.mark.parametrize(
    ("rule", "fault", "fix"),
    [
        ("unknown-config-key", "lerning_rate: 2e-5", "learning_rate: 2e-5"),
        ("config-value-invalid", "lr_scheduler_type: cosin", "lr_scheduler_type: cosine"),
        ("config-conflict", "fp16: true\nbf16: true", "bf16: true"),
    ],
)
def test_a_config_against_the_installed_training_arguments(tmp_path, rule, fault, fix):
    path = tmp_path / "c.yaml"
    assert kit.only(checked(path, fault, rule), rule).location == f"{path}:1"
    kit.quiet(checked(path, fix, rule), rule)


def test_an_implausible_value_in_a_live_run(tmp_path):
    rule = "config-value-implausible"
    report = kit.train(kit.trainer(tmp_path, args={"adam_epsilon": 1e8, "max_steps": 1}), select=[rule])
    assert kit.only(report, rule).location == "args.adam_epsilon"
    kit.quiet(kit.train(kit.trainer(tmp_path, args={"max_steps": 1}), select=[rule]), rule)


@pytest.mark.parametrize(
    ("name", "known", "expected"),
    [("max_stepz", "max_steps", True), ("min_steps", "max_steps", False), ("lora_r_max", "lora_r", False)],
)
def test_what_counts_as_a_typo(name, known, expected):
    assert is_typo(name, known) == expected
