"""A model's own code comes from the revision and the cache that the config names."""

import json
import os
import subprocess
import sys

import pytest

from tests import kit

PINNED, MAIN = "1" * 40, "2" * 40
ANNOUNCE = "import sys\nprint('code of {revision}', file=sys.stderr)\n"
FILES = {
    "settings.py": "from transformers import LlamaConfig\nclass Settings(LlamaConfig):\n    model_type = 'own'\n",
    "network.py": "from transformers import LlamaForCausalLM\nfrom .settings import Settings\n"
    "class Network(LlamaForCausalLM):\n    config_class = Settings\n",
}
AUTO_MAP = {"AutoConfig": "settings.Settings", "AutoModelForCausalLM": "network.Network"}


def cache_two_revisions(cache):
    repository = cache / "models--owner--own"
    for revision in (PINNED, MAIN):
        folder = repository / "snapshots" / revision
        kit.tokenizer().save_pretrained(folder)
        config = kit.model().config.to_dict() | {"model_type": "own", "auto_map": AUTO_MAP}
        (folder / "config.json").write_text(json.dumps(config))
        for name, code in FILES.items():
            (folder / name).write_text(ANNOUNCE.format(revision=revision) + code)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(MAIN)


@pytest.mark.parametrize("cache", ["home/hub", pytest.param("elsewhere", marks=pytest.mark.slow)])
def test_only_the_pinned_code_runs(tmp_path, cache):
    cache_two_revisions(tmp_path / cache)
    (tmp_path / "text.txt").write_text("\n".join(kit.texts(64)))
    config = {"model_name_or_path": "owner/own", "model_revision": PINNED, "trust_remote_code": True}
    config |= {"train_file": "text.txt", "block_size": 16} | ({"cache_dir": cache} if cache == "elsewhere" else {})
    (tmp_path / "job.json").write_text(json.dumps(config))
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "trainguard", "check", "job.json"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    assert (done.stderr.count(f"code of {PINNED}"), done.stderr.count(f"code of {MAIN}")) == (2, 0)
