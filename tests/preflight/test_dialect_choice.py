"""Which dialect `check` takes a config for, and what it says where it has none or cannot tell."""

import re
from pathlib import Path

import pytest
import yaml

from tests.preflight import jobs
from tests.preflight.jobs import files, mixture
from trainguard.checks.config.readers.read import read_config
from trainguard.checks.config.readers.types import declared_fields
from trainguard.preflight.dialects import DIALECTS
from trainguard.preflight.dialects.detect import as_meant, choose

pytestmark = pytest.mark.usefixtures("in_jobs_folder")


def dialect_of(config, name="job.yaml"):
    Path(name).write_text(yaml.safe_dump(config))
    return choose(read_config(Path(name)), None)[0].name


@pytest.mark.parametrize(
    ("config", "dialect"),
    [
        (files("bert", "two", max_seq_length=32), "classification"),
        (files("llama", "two", max_seq_length=32), "classification"),
        (files("bert-two-classes", "text"), "classification"),
        (files("llama", "two"), "language-modeling"),
        (files("bert", "two", mlm_probability=0.2), "language-modeling"),
        (files("bert", "text", max_seq_length=32), "language-modeling"),
        (files("t5", "summaries"), "seq2seq"),
        (files("t5", "summaries", block_size=8, num_beams=2), "seq2seq"),
        (mixture("chats"), "trl-sft"),
        (mixture("answers", eos_token="</s>"), "trl-sft"),
        (mixture("chats", loss_type="nl"), "trl-sft"),
        (mixture("pairs", loss_type="ipo"), "trl-dpo"),
        (mixture("pairs"), "trl-dpo"),
        (mixture("pairs", beta=0.1, eos_token="</s>"), "trl-dpo"),
        (mixture("pairs-and-text", packing=True), "trl-sft"),
        (mixture("chats", packing=True, use_vllm=True), "trl-sft"),
        (mixture("thumbs", beta=0.1), "trl-kto"),
        (mixture("thumbs"), "trl-kto"),
        (mixture("pairs", beta=0.1, desirable_weight=2), "trl-kto"),
        (mixture("pairs", loss_type="kto"), "trl-kto"),
        (mixture("pairs", center_rewards_coefficient=0.01), "trl-reward"),
        (mixture("pairs", chat_template_path="llama"), "trl-reward"),
        (mixture("pairs", "bert-two-classes"), "trl-reward"),
        (mixture("pairs", use_peft=True, lora_task_type="SEQ_CLS"), "trl-reward"),
        (mixture("prompts", reward_funcs=["think_format_reward"], max_completion_length=8), "trl-grpo"),
        (mixture("prompts", reward_func=["think_format_reward"]), "trl-grpo"),
        (mixture("prompts", reward_model_name_or_path="bert", beta=0.1), "trl-grpo"),
        (mixture("prompts", reward_funcs=["a"], loss_type="dr_grpo"), "trl-grpo"),
        (mixture("prompts", normalize_advantages=True), "trl-rloo"),
        (mixture("prompts", beta=0.1), "trl-grpo"),
    ],
)
def test_the_data_and_the_model_decide_where_the_keys_do_not(config, dialect):
    assert dialect_of(config) == dialect


def test_a_files_name_decides_nothing():
    assert dialect_of(mixture("chats"), "dpo.yaml") == "trl-sft"
    assert dialect_of(mixture("pairs"), "sft.yaml") == "trl-dpo"


@pytest.mark.parametrize(
    ("config", "dialect", "fixes"),
    [
        (files("bert", "two", line_by_lin=True, lerning_rate=1), "language-modeling", "line_by_line learning_rate"),
        (files("absent/model/folder", "two", metric_nam="f1"), "classification", "metric_name"),
        (files("absent/model/folder", "text", sorce_lang="en", target_lang="ro"), "seq2seq", "source_lang"),
        ({"model_name_or_path": "llama", "dataset_nam": "a", "packng": True}, "trl-sft", "dataset_name packing"),
    ],
)
def test_typos_leave_the_dialect_known(config, dialect, fixes):
    if dialect.startswith("trl"):
        pytest.importorskip("trl")
    report = jobs.check(config)
    assert report["coverage"]["summary"]["dialect"].startswith(dialect)
    errors = [(finding["rule"], finding["fix"]) for finding in report["findings"] if finding["severity"] == "error"]
    assert errors == [("unknown-config-key", f"Rename it to {key}") for key in fixes.split()]


def test_no_valid_key_is_taken_for_a_typo(tmp_path):
    pytest.importorskip("trl")
    (tmp_path / "c.yaml").write_text("a: 1")
    config = read_config(tmp_path / "c.yaml")
    schemas = {schema for dialect in DIALECTS.values() for schema in dialect.schemas(config)}
    keys = {field.name for schema in schemas for field in declared_fields(schema)}
    assert len(keys) > 150 and {key for key in keys if as_meant([key]) != {key}} == set()


SWIFT = {"model": "llama", "model_type": "llama", "dataset": "chats.json", "tuner_type": "lora", "max_length": 8}


@pytest.mark.parametrize(
    ("config", "advice"),
    [
        (mixture("prompts", teacher_model_name_or_path="llama"), "-m trl.scripts.distillation --config job.json"),
        (SWIFT, "ms-swift, which is not installed"),
        ({"model_name_or_path": "llama", "stage": "sft", "dataset": "a"}, "LLaMA-Factory, which is not installed"),
        ({"base_model": "llama", "datasets": [{"path": "chats.json"}]}, "Axolotl, which is not installed"),
        (files("bert", "tagged", label_column_name="ner_tags"), "run_ner.py.* check SCRIPT.py job.json"),
        (files("bert", "questions", doc_stride=8), "run_qa.py.* check SCRIPT.py job.json"),
        (mixture("pairs-and-text"), "cannot detect .* --dialect trl-sft or --dialect trl-dpo"),
        (files("bert", "two", validation_file=None, do_eval=True), "cannot detect .* --dialect classification or"),
        (files("bert", "text", num_beams=2, metric_name="f1"), "cannot detect .* --dialect classification or"),
        ({"model_name_or_path": "llama", "data_path": "a.json", "lr": 1}, "cannot detect .* check SCRIPT.py ARGS"),
    ],
)
def test_another_programs_config_gets_no_dialects_advice(config, advice):
    report = jobs.check(config)
    assert (report["verdict"], report["findings"]) == ("incomplete", [])
    (entry,) = report["skipped"]
    assert re.search(advice, entry["reason"]) and "--dialect" in entry["reason"]


def test_the_named_dialect_settles_it():
    pytest.importorskip("trl")
    assert jobs.check(mixture("pairs-and-text"), "--dialect", "trl-dpo")["verdict"] == "pass"
