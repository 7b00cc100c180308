"""With `--max-rows`, only the first rows of a dataset on the hub are fetched. The hub is a local one."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests import kit
from tests.preflight.local_hub import NAME, TOKEN

SHARDS = [f"train-0000{number}-of-00004.parquet" for number in range(4)]
FEW = ["--max-rows", "8"]
SCRIPT = {"dataset_name": NAME, "token": TOKEN, "cache_dir": "own-cache"}
MIXTURE = {"datasets": [{"path": NAME, "split": "train[:90%]"}], "test_split_size": 150, "eval_strategy": "epoch"}
# In the order in which they run. The last fills the cache.
JOBS = {
    "causal": (SCRIPT | {"model_name_or_path": "llama", "block_size": 16, "do_eval": True}, FEW),
    "labelled": (SCRIPT | {"model_name_or_path": "bert", "max_seq_length": 16}, FEW),
    "recipe": ({"model_name_or_path": "llama", "dataset_name": NAME, "packing": False}, FEW),
    "mixture": (MIXTURE | {"model_name_or_path": "llama"}, FEW),
    "no-token": ({"model_name_or_path": "llama", "dataset_name": NAME, "block_size": 16}, FEW),
    "whole": (SCRIPT | {"model_name_or_path": "llama", "block_size": 16}, []),
}
RECIPES = ("recipe", "mixture")


@pytest.fixture(scope="module")
def results(tmp_path_factory, jobs_folder):
    folder = tmp_path_factory.mktemp("hub")
    (folder / "data").mkdir()
    for number, shard in enumerate(SHARDS):  # Sorted by label, so the first rows have only one.
        rows = {"text": kit.texts(600, seed=number), "label": [number] * 600}
        pq.write_table(pa.table(rows), folder / "data" / shard)
    for name in ("llama", "bert"):
        (folder / name).symlink_to(jobs_folder / name)
    for at, (name, (config, options)) in enumerate(JOBS.items()):
        job = {"config": config, "options": options, "own_token": TOKEN if name in RECIPES else "hf_another"}
        (folder / f"{at}-{name}.job").write_text(json.dumps(job))
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment["PYTHONPATH"] = str(Path(__file__).parents[2])
    command = [sys.executable, "-m", "tests.preflight.local_hub", str(folder)]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    read = {path.stem.partition("-")[2]: json.loads(path.read_text()) for path in folder.glob("*.result")}
    return read | {"folder": folder}


@pytest.mark.parametrize("name", ["causal", "labelled", *RECIPES])
def test_only_the_first_file_is_fetched(results, name):
    if name in RECIPES and not find_spec("trl"):
        pytest.skip("needs TRL")
    report, fetched = results[name]
    assert (report["verdict"], fetched) == ("pass", SHARDS[:1]), report
    assert report["coverage"]["summary"]["train"]["rows"] == 8
    assert any(entry["rule"] == "data" and NAME in entry["reason"] for entry in report["skipped"])
    assert "optimizer step" not in report["coverage"]["summary"]["steps"]


def test_without_the_option_all_is_fetched_into_the_configs_cache(results):
    report, fetched = results["whole"]
    assert (report["verdict"], fetched) == ("pass", SHARDS)
    assert list(results["folder"].glob("own-cache/**/*.arrow"))
    assert not list(results["folder"].glob("home/datasets/owner*/**/*.arrow"))


def test_it_is_the_configs_token_that_opens_the_data(results):
    report, fetched = results["no-token"]
    assert (report["verdict"], fetched) == ("incomplete", [])
