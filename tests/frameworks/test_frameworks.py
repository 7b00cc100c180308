"""Axolotl, LLaMA-Factory and ms-swift through their usual commands. Each needs an environment of its own."""

import json
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml

from tests.frameworks.jobs import COMMANDS, LIMIT_KEYS, TEMPLATE_KEYS, Job, write_files

pytestmark = pytest.mark.frameworks
INSTALLED = [name for name in COMMANDS if find_spec(name)]
CALLBACKS = Path(__file__).parents[2] / "callbacks"
PUBLIC = Path(__file__).parents[3] / "shared" / "public-configs"
RECIPES = ["sft", "packed", "dpo"]


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    write_files(folder := tmp_path_factory.mktemp("files"))
    return folder


@pytest.fixture
def recipe():
    return "sft"


@pytest.fixture(params=INSTALLED)
def job(request, recipe, files, tmp_path):
    return Job(request.param, recipe, files, tmp_path)


def alarms(report):
    return {finding["rule"]: finding for finding in report["findings"] if finding["severity"] != "note"}


def assert_healthy(report):
    assert (report["verdict"], alarms(report)) == ("pass", {}), report["skipped"]
    assert {"token-id-out-of-range", "answers-truncated", "chat-template-foreign"} <= set(report["checked"])


def assert_opens_and_closes(done):
    said = done.stdout + done.stderr
    assert [said.count(line) for line in ("trainguard is watching this run", "trainguard pass: ")] == [1, 1], said[
        -3000:
    ]


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_healthy_job_passes_and_its_output_folder_is_untouched(job):
    job.write()
    (job.folder / "out").mkdir()
    for name in ("adapter_config.json", "args.json", "debug.log", "tokenizer_config.json"):
        (job.folder / "out" / name).write_text('{"finished": true}')
    before = job.contents()
    assert_healthy(report := job.check(FORCE_TORCHRUN="1", NPROC_PER_NODE="2"))
    assert report["coverage"]["summary"]["dialect"].startswith(job.framework)
    assert job.contents() == before


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_healthy_run_is_quiet_and_has_the_unguarded_weights(job):
    job.write()
    unguarded = job.weights(job.run(*job.command))
    done = job.run("trainguard", "run", *job.command)
    assert_healthy(job.report(done))
    assert job.weights(done) == unguarded
    assert "guarded nothing" not in done.stderr
    assert_opens_and_closes(done)


@pytest.mark.parametrize("way", ["check", "live"])
@pytest.mark.parametrize("fault", ["added token", "short limit", "wrong template"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_fault_is_named_in_the_frameworks_keys(job, fault, way):
    job.write(fault)
    report = job.check() if way == "check" else job.report(job.run("trainguard", "run", *job.command))
    rule, key = {
        "added token": {
            "axolotl": ("new-tokens-frozen", "lora_modules_to_save"),  # It resizes the embedding by itself.
            "llamafactory": ("token-id-out-of-range", "resize_vocab"),
            "swift": ("token-id-out-of-range", "new_special_tokens"),
        }[job.framework],
        "short limit": ("answers-truncated", LIMIT_KEYS[job.framework]),
        "wrong template": ("chat-template-foreign", TEMPLATE_KEYS[job.framework]),
    }[fault]
    found = alarms(report)
    assert rule in found, (found, report["skipped"])
    assert f"`{key}" in found[rule]["fix"]
    assert not any("resize_token_embeddings" in finding["fix"] for finding in found.values())


@pytest.mark.parametrize("job", [name for name in INSTALLED if name == "llamafactory"], indirect=True)
def test_two_ranks(job):
    job.write(use_cpu=True, ddp_backend="gloo")
    launch = {"FORCE_TORCHRUN": "1", "NPROC_PER_NODE": "2"}
    unguarded = job.weights(job.run(*job.command, **launch))
    done = job.run("trainguard", "run", *job.command, **launch)
    assert_healthy(report := job.report(done))
    assert {"replicas-diverged", "ranks-share-data"} <= set(report["checked"])
    assert job.weights(done) == unguarded


@pytest.mark.parametrize("job", [name for name in INSTALLED if name == "llamafactory"], indirect=True)
def test_a_command_that_would_launch_is_checked_in_one_process(job):
    job.write()
    assert_healthy(job.check("-m", "llamafactory.cli", "train", FORCE_TORCHRUN="1"))
    assert not (job.folder / "out").exists()


@pytest.mark.parametrize("job", [name for name in INSTALLED if name == "llamafactory"], indirect=True)
@pytest.mark.parametrize("keys", [{"bf16": True}, {"use_cpu": True}], ids=["gpu", "cpu"])
def test_a_command_and_its_config_get_the_same_memory_answer(job, keys):
    def answer(report):
        skipped = [each for each in report["skipped"] + report["not_applicable"] if "memory" in each["rule"]]
        return report["plan"], skipped

    job.write(**keys)
    of_config = answer(job.check("--gpu-memory", "24"))
    assert answer(job.check("--gpu-memory", "24", "-m", "llamafactory.cli", "train")) == of_config


def test_run_trains_the_config(job):
    job.write()
    done = job.run("trainguard", "run", "--ignore", "double-bos", "job.yaml")
    assert_healthy(report := job.report(done))
    assert "double-bos" not in report["checked"] and job.weights(done)


def test_the_native_hook(job):
    if job.framework == "axolotl":
        job.write(plugins=["trainguard.integrations.axolotl.TrainGuardPlugin"])
        done = job.run(*job.command)
    elif job.framework == "swift":
        job.write()
        done = job.run(*job.command, "--external_plugins", str(CALLBACKS / "ms_swift.py"), "--callbacks", "trainguard")
    else:
        job.write()
        done = job.run(sys.executable, shutil.copy(CALLBACKS / "llama_factory.py", job.folder), "job.yaml")
    assert_healthy(job.report(done))
    assert job.weights(done)
    assert_opens_and_closes(done)


def test_show_prints_the_frameworks_own_rows(job):
    job.write()
    done = job.run("trainguard", "show", "-n", "2", "job.yaml")
    assert done.returncode == 0 and "<|im_start|>" in done.stdout, done.stderr[-3000:]


def test_a_misspelt_key_is_named_and_the_rest_is_checked(job):
    job.write(warmup_step=2)
    report = job.check()
    (finding,) = alarms(report).values()
    assert (finding["rule"], finding["fix"], finding["location"][:9]) == (
        "unknown-config-key",
        "Rename it to warmup_steps",
        "job.yaml:",
    )
    assert "token-id-out-of-range" in report["checked"]


def test_what_the_framework_refuses_fails(job):
    refused = {"axolotl": {"batch_size": 4}, "llamafactory": {"template": "chat-ml"}, "swift": {"packing": True}}
    job.write(**refused[job.framework])
    report = job.check()
    assert (report["verdict"], list(alarms(report))) == ("fail", ["config-conflict"]), report["skipped"]


def test_a_config_for_gpus_is_checked_without_them(job):
    changes = {
        "axolotl": {"adapter": "qlora", "load_in_4bit": True, "attn_implementation": "flash_attention_2"}
        | {"plugins": ["axolotl.integrations.liger.LigerPlugin"], "liger_rms_norm": True, "wandb_project": "a"},
        "llamafactory": {"quantization_bit": 4, "flash_attn": "fa2", "enable_liger_kernel": True},
        "swift": {"quant_method": "bnb", "quant_bits": 4, "attn_impl": "flash_attn", "packing": True},
    }
    job.write(bf16=True, deepspeed="zero2.json", **changes[job.framework])
    assert_healthy(report := job.check())
    assert any("deepspeed" in entry["reason"] and "attn" in entry["reason"] for entry in report["skipped"])


@pytest.mark.parametrize("recipe", ["packed"])
def test_packing_that_lets_documents_see_each_other(job):
    if job.framework == "swift":
        pytest.skip("it refuses such packing")
    changes, fix = {
        "axolotl": ({"attn_implementation": None, "micro_batch_size": 1}, "attn_implementation"),
        "llamafactory": ({"neat_packing": False, "packing": True}, "neat_packing: true"),
    }[job.framework]
    job.write(**changes)
    assert fix in alarms(job.check())["packed-sample-leak"]["fix"]


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="the public configs are not beside this clone")
@pytest.mark.parametrize(
    "path", [path for name in INSTALLED for path in sorted(PUBLIC.glob(f"{name}/*"))], ids=lambda path: path.name
)
def test_a_public_config_passes_with_a_model_and_data_at_hand(path, files, tmp_path):
    job = Job(path.parent.name, "dpo" if "dpo" in path.name else "sft", files, tmp_path)
    job.write()
    own = yaml.safe_load((tmp_path / "job.yaml").read_text())
    shutil.copy(path, tmp_path / "job.yaml")
    keys = ("base_model", "datasets", "special_tokens", "chat_template")
    if job.framework == "llamafactory":
        keys = ("model_name_or_path", "dataset_dir", "dataset", "template")
    options = [word for key in keys for word in ("--set", f"{key}={json.dumps(own[key]) if key in own else ''}")]
    if job.framework == "axolotl":  # So few rows are too few to evaluate in packs.
        options += ["--set", "eval_sample_packing=false"]
    assert_healthy(job.check(*options))


def test_a_model_that_cannot_be_reached_is_no_fault_of_the_config(job):
    job.write(
        **{{"axolotl": "base_model", "llamafactory": "model_name_or_path", "swift": "model"}[job.framework]: "no/model"}
    )
    report = job.check()
    assert (report["verdict"], report["findings"]) == ("incomplete", [])
    assert any("crashed before training" in entry["reason"] for entry in report["skipped"])
