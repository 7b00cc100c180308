import importlib.util
import json
import re
import sys
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers

from trainguard import cli
from trainguard.checks.config.readers.read import read_config
from trainguard.preflight.dialects.detect import choose

ROOT = Path(__file__).parents[2]
ASSETS = ROOT / "examples/assets"
PUBLIC = ROOT.parent / "shared/public-configs"
REAL = f"model_name_or_path: {ASSETS / 'tiny-causal'}\ntrain_file: {ASSETS / 'lighthouse.txt'}\nblock_size: 32\n"
UNREACHABLE = "model_name_or_path: ./absent\ntrain_file: absent.txt\n"
SFT = "model_name_or_path: ./absent\ndataset_name: ./absent\n# trl sft\n"
LAUNCH = "compute_environment: LOCAL_MACHINE\nnum_processes: 4\n"

needs_trl = pytest.mark.skipif(not importlib.util.find_spec("trl"), reason="needs TRL")


@pytest.fixture
def check(tmp_path, monkeypatch, capfd, configs_in_this_process):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)

    def check(content, *options, launch=None, name="c.yaml", form="json"):
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        if launch:
            Path("launch.yaml").write_text(launch)
            options += ("--accelerate-config", "launch.yaml")
        status = cli.run(["check", "--format", form, *options, name])
        out = capfd.readouterr().out
        return status, json.loads(out) if form == "json" else out

    return check


def found(report):
    return {(f["location"], f["rule"], f["severity"]) for f in report["findings"] if f["severity"] != "note"}


def assert_quiet(report, rule):
    assert not found(report)
    assert rule in report["checked"], (report["skipped"], report["not_applicable"])


def test_all_problems_come_in_one_run_though_the_model_is_absent(check):
    lines = "lerning_rate: 1\nseed: 1\nseed: 2\nlr_scheduler_type: cosin\nadam_beta1: 1\nfp16: true\nbf16: true\nzzz: 1"
    status, report = check(UNREACHABLE + lines)
    assert status == 1
    assert found(report) == {
        ("c.yaml:3", "unknown-config-key", "error"),
        ("c.yaml:4", "unknown-config-key", "error"),
        ("c.yaml:6", "config-value-invalid", "error"),
        ("c.yaml:7", "config-value-invalid", "error"),
        ("c.yaml:8", "config-conflict", "error"),
        ("c.yaml:10", "unknown-config-key", "warning"),
    }
    assert "./absent" in report["skipped"][-1]["reason"]


def test_at_most_200_unknown_keys_are_listed(check):
    _, report = check(UNREACHABLE + "".join(f"k{index}: 1\n" for index in range(5000)))
    assert len(report["findings"]) == 200 and "4,800 further" in report["skipped"][0]["reason"]


def test_keys_on_one_line_each_get_a_finding(check):
    _, report = check('{"train_file": "a.txt", "lerning_rate": 1, "max_stepz": 1}', name="c.json")
    assert [finding["fix"] for finding in report["findings"]] == [
        "Rename it to learning_rate",
        "Rename it to max_steps",
    ]


@pytest.mark.parametrize(
    ("fault", "fix"),
    [
        ({"load_best_model_at_end": True}, {"eval_strategy": "steps"}),
        ({"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 300}, {"save_steps": 600}),
        ({"lr_scheduler_type": "reduce_lr_on_plateau"}, {"eval_strategy": "epoch"}),
        ({"lr_scheduler_type": "cosine_with_min_lr"}, {"lr_scheduler_kwargs": {"min_lr": 0}}),
        ({"dataloader_prefetch_factor": 2}, {"dataloader_num_workers": 1}),
        ({"dataloader_persistent_workers": True}, {"dataloader_num_workers": 1}),
        ({"save_steps": 1.5}, {"save_steps": 0.5}),
        ({"report_to": "wanb"}, {"report_to": "none"}),
        ({"learning_rate": -1}, {"learning_rate": "2e-5"}),
    ],
)
def test_trainer_rejects_what_is_reported_as_an_error(check, fault, fix):
    def text(values):
        return UNREACHABLE + "".join(f"{key}: {json.dumps(value)}\n" for key, value in values.items())

    status, report = check(text(fault))
    assert (status, [finding["location"] for finding in report["findings"]]) == (1, ["c.yaml:3"])
    healthy = check(text(fault | fix))[1]
    assert healthy["findings"] == [] and report["findings"][0]["rule"] in healthy["checked"]
    with pytest.raises(ValueError):
        args = transformers.TrainingArguments("out", **{"use_cpu": True, "report_to": "none"} | fault)
        rows = [{"input": [0.0]}]
        trainer = transformers.Trainer(torch.nn.Linear(1, 1), args, train_dataset=rows, eval_dataset=rows)
        trainer.get_train_dataloader()
        trainer.create_optimizer_and_scheduler(4)


def test_float16_weights_under_fp16(check):
    job = UNREACHABLE + "dtype: float16\n"
    conflict = {("c.yaml:3", "config-conflict", "error")}
    assert found(check(job + "fp16: true")[1]) == conflict
    assert found(check(job, launch=LAUNCH + "distributed_type: MULTI_GPU\nmixed_precision: fp16")[1]) == conflict
    assert_quiet(check(job + "fp16: true", launch=LAUNCH + "distributed_type: DEEPSPEED")[1], "config-conflict")
    weight = torch.nn.Parameter(torch.ones(1, dtype=torch.float16))
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(weight.float().sum()).backward()
    with pytest.raises(ValueError, match="FP16 gradients"):
        scaler.step(torch.optim.SGD([weight]))


def test_windows_line_ends_and_curly_quotes(check):
    healthy = check(UNREACHABLE.replace("\n", "\r\n").encode("utf-8-sig"))[1]
    assert healthy["findings"] == [] and "config-value-invalid" in healthy["checked"]
    _, report = check(
        UNREACHABLE + "run_name: \u201ca\u201d\noutput_dir: '\u201cmeant\u201d'\nlabel_names: [\u2018b\u2019]"
    )
    assert found(report) == {(f"c.yaml:{line}", "config-value-invalid", "error") for line in (3, 5)}


@needs_trl
def test_trl_cannot_read_utf_16(check):
    from trl import ModelConfig, TrlParser

    status, report = check(SFT.encode("utf-16"))
    assert status == 2 and re.match("c.yaml:1: .*save the file as UTF-8", report["skipped"][0]["reason"])
    with pytest.raises(UnicodeDecodeError):
        TrlParser(ModelConfig).parse_args_and_config(["--config", "c.yaml"])


@needs_trl
def test_launcher_keys_and_env_are_quiet_and_counted(check):
    recipe = SFT + "env: {A: 1}\nnum_processes: 4\nmain_process_port: 1\naccelerate_config: zero3\nmax_steps: 7\n"
    healthy = check(recipe)[1]
    assert healthy["findings"] == [] and "unknown-config-key" in healthy["checked"]
    _, out = check(recipe + "max_seq_length: 8", form="text")
    assert "now calls it 'max_length'" in out and "dialect: trl-sft" in out
    assert "effective batch size 32 " in out and "7 optimizer steps" in out


def test_without_trl_the_extra_is_named(check, monkeypatch):
    monkeypatch.setitem(sys.modules, "trl", None)
    status, report = check(SFT)
    assert status == 2 and "trainguard[trl]" in report["skipped"][0]["reason"]


@pytest.mark.parametrize(
    ("keys", "dialect"),
    [
        ("dataset_name: a\nmax_seq_length: 8", "language-modeling"),
        ("train_file: a\nblock_size: 8\npacking: true", "language-modeling"),
        ("train_file: a\nlabel_column_name: b", "classification"),
        ("dataset_name: a\nsource_lang: en", "seq2seq"),
        ("dataset_name: a\nuse_peft: true\nloss_type: dft", "trl-sft"),
        ("dataset_name: a\nloss_type: [ipo]", "trl-dpo"),
        ("# trl dpo --config c.yaml\ndataset_name: a\nmax_length: 8", "trl-dpo"),
    ],
)
def test_recognition(tmp_path, keys, dialect):
    (tmp_path / "c.yaml").write_text(keys)
    assert choose(read_config(tmp_path / "c.yaml"), None)[0].name == dialect


def test_a_forced_dialect_decides_which_keys_are_known(check):
    job = UNREACHABLE + "source_lang: en\n"
    healthy = check(job)[1]
    assert healthy["findings"] == [] and "unknown-config-key" in healthy["checked"]
    assert found(check(job, "--dialect", "language-modeling")[1]) == {("c.yaml:3", "unknown-config-key", "warning")}


def test_the_step_count_follows_the_launch(check):
    job = REAL + "per_device_train_batch_size: 2\ngradient_accumulation_steps: 3\nnum_train_epochs: 2\n"
    status, out = check(job, launch=LAUNCH + "distributed_type: MULTI_GPU\nmixed_precision: no", form="text")
    rows = int(re.search(r"train: (\d+) rows", out)[1])
    assert status == 0 and "effective batch size 24 " in out
    assert f"; {2 * -(-rows // 24)} optimizer steps" in out


def test_launch_and_deepspeed_against_the_recipe(check):
    Path("ds.json").write_text(
        '{"train_batch_size": 32,\n"gradient_accumulation_steps": 2,\n"gradient_clipping": "auto",\n'
        '"fp16": {\n"enabled": true},\n"zero_optimization": {"stage": 2}}'
    )
    launch = LAUNCH + "distributed_type: DEEPSPEED\nnum_gpus: 4\ndeepspeed_config:\n  deepspeed_config_file: ds.json\n"
    _, report = check(UNREACHABLE + "bf16: true", launch=launch + "  zero_stage: 3\n")
    assert found(report) == {
        ("launch.yaml:4", "unknown-config-key", "error"),
        *((place, "config-conflict", "error") for place in ("launch.yaml:7", "ds.json:2", "ds.json:5")),
    }
    fixed = "fp16: true\ngradient_accumulation_steps: 2\nper_device_train_batch_size: 4\n"
    assert_quiet(check(UNREACHABLE + fixed, launch=launch.replace("num_gpus: 4\n", ""))[1], "config-conflict")


def test_checkpointing_twice_under_fsdp(check):
    launch = LAUNCH + "distributed_type: FSDP\nfsdp_config:\n  fsdp_activation_checkpointing: true\n"
    assert_quiet(check(UNREACHABLE, launch=launch)[1], "config-conflict")
    _, report = check(UNREACHABLE + "gradient_checkpointing: true", launch=launch)
    assert found(report) == {("launch.yaml:5", "config-conflict", "error")}


@needs_trl
def test_trl_defaults_count_in_a_conflict(check):
    launch = LAUNCH + "distributed_type: FSDP\nfsdp_config:\n  fsdp_activation_checkpointing: true\n"
    assert found(check(SFT, launch=launch)[1]) == {("launch.yaml:5", "config-conflict", "error")}
    assert_quiet(check(SFT + "gradient_checkpointing: false", launch=launch)[1], "config-conflict")
    assert found(check(SFT + "deepspeed: {bf16: {enabled: false}}")[1])
    assert_quiet(check(SFT + "fp16: true")[1], "config-conflict")


def test_an_absent_launch_config_is_incomplete(check):
    assert check(REAL, "--accelerate-config", "absent.yaml")[0] == 2


ANSWERS = {
    "axolotl": "Axolotl, which is not installed",
    "llamafactory": "LLaMA-Factory, which is not installed",
    "accelerate": "--accelerate-config",
    "llama-3.1-70b": "model_name_or_path",
}


@pytest.mark.parametrize("path", [p for p in sorted(PUBLIC.glob("*/**/*.*")) if p.is_file()], ids=lambda p: p.name)
def test_public_configs(check, path):
    content, folder = path.read_bytes(), path.parent.name
    if folder != "trl":
        status, report = check(content, name="c" + path.suffix)
        assert (status, report["findings"]) == (2, [])
        assert ANSWERS[folder] in report["skipped"][0]["reason"]
        if folder == "accelerate":
            assert not found(check(UNREACHABLE + "bf16: true", "--accelerate-config", str(path))[1])
        return
    pytest.importorskip("trl")
    from trl.scripts import dpo, sft

    _, report = check(content)
    config = read_config(Path("c.yaml"))
    assert choose(config, None)[0].name == f"trl-{path.name[:3]}"
    parser = {"sft": sft, "dpo": dpo}[path.name[:3]].make_parser()
    dropped = parser.set_defaults_with_config(**dict.fromkeys(config.entries))[::2]
    named = {f["evidence"]["key"] for f in report["findings"] if f["evidence"].get("kind") in ("renamed", "removed")}
    assert named == {option[2:] for option in dropped}
