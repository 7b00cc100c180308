"""Ten model-written training scripts pass a check on each system, and their project's folder stays as it was."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import zipfile
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest
from transformers import AutoModelForMaskedLM, AutoModelForSeq2SeqLM

from tests import kit
from tests.sandbox.systems import WINDOWS, Ended, require, state

ROOT = Path(__file__).parents[2]
FOLDER = Path(__file__).with_name("scripts")
SCRIPTS = sorted(path.stem for path in FOLDER.glob("*.py"))
SYSTEMS = ["namespaces", "docker", "no kernel support", WINDOWS]
QUICK = [("memmap_pretraining", "docker"), ("instruction_tuning", SYSTEMS[2])]
ARGUMENTS = {
    "grouped_text": [
        *("--model_name_or_path", "models/causal", "--train_file", "data/corpus.txt", "--output_dir", "out/clm"),
        *("--cache_dir", "cache", "--preprocessing_num_workers", "2", "--overwrite_cache", "--report_to", "none"),
    ]
}
SHELL_WRITES = {"preference_pairs": "os.system("}
CHAT = "{% for m in messages %}{{ 'w5' if m.role == 'user' else 'w6' }} {{ m.content }} </s> {% endfor %}"
CHAT += "{% if add_generation_prompt %}w6 {% endif %}"

# Runs a script as Python does, and prints how many optimizer steps it took.
COUNT_STEPS = """
import os, runpy, sys
from torch.optim.optimizer import register_optimizer_step_post_hook
steps = []
register_optimizer_step_post_hook(lambda *_: steps.append(1))
del sys.argv[0]
runpy.run_path(os.path.abspath(sys.argv[0]), run_name="__main__")
print("\\nsteps:", len(steps))
"""


def write_models(folder):
    for name, model, tokenizer in [
        ("causal", kit.model(), kit.tokenizer()),
        ("chat", kit.model(), kit.tokenizer(chat_template=CHAT)),
        ("masked", kit.model("bert", AutoModelForMaskedLM), kit.tokenizer()),
        ("seq2seq", kit.model("t5", AutoModelForSeq2SeqLM), kit.tokenizer()),
    ]:
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)


def write_data(folder):
    folder.mkdir()
    prompts, answers, others = (kit.texts(32, seed=seed) for seed in range(3))
    pairs = list(zip(prompts, answers, strict=True))
    (folder / "corpus.txt").write_text("\n".join(prompts + answers))
    (folder / "instructions.json").write_text(json.dumps([{"instruction": p, "output": a} for p, a in pairs]))
    chats = [{"messages": [{"role": "user", "content": p}, {"role": "assistant", "content": a}]} for p, a in pairs]
    (folder / "chat.jsonl").write_text("\n".join(map(json.dumps, chats)))
    topics = [(" ".join(f"w{i}" for i in row["input_ids"]), row["labels"]) for row in kit.topics()]
    pd.DataFrame(topics, columns=["text", "label"]).to_csv(folder / "train.csv", index=False)
    with zipfile.ZipFile(folder / "articles.zip", "w") as archive:
        archive.writestr("articles.csv", pd.DataFrame(pairs, columns=["article", "summary"]).to_csv(index=False))
    with closing(sqlite3.connect(folder / "votes.db")) as database, database:
        database.execute("CREATE TABLE votes (prompt, chosen, rejected)")
        votes = [(p, f" {a} ", f" {o} ") for (p, a), o in zip(pairs, others, strict=True)]
        database.executemany("INSERT INTO votes VALUES (?, ?, ?)", votes)


class Project:
    """A git repository with models, data and one script. The cache of `datasets` is beside it, in `top`."""

    def __init__(self, top, script):
        self.top, self.folder, self.cache, self.script = top, top / "project", top / "datasets", script
        self.command = ["train.py", *ARGUMENTS.get(script, ())]
        write_models(self.folder / "models")
        write_data(self.folder / "data")
        shutil.copy(FOLDER / f"{script}.py", self.folder / "train.py")
        author = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        for arguments in (["init", "-q"], ["add", "train.py"], [*author, "commit", "-qm", "Add the script"]):
            subprocess.run(["git", *arguments], cwd=self.folder, check=True)

    def train(self):
        before = state(self.folder)
        env = os.environ | {"HF_DATASETS_CACHE": str(self.cache), "HF_HUB_OFFLINE": "1"}
        command = [sys.executable, "-c", COUNT_STEPS, *self.command]
        ran = subprocess.run(command, cwd=self.folder, env=env, capture_output=True, text=True)
        assert ran.returncode == 0, ran.stderr[-3000:]
        self.steps = int(ran.stdout.rpartition("steps:")[2])
        self.written = {Path(path) for path, now in state(self.folder).items() if before.get(path) != now}
        return self


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Gives a script's project after one real run."""
    projects = {}

    def get(script):
        if script not in projects:
            projects[script] = Project(tmp_path_factory.mktemp(script), script).train()
        return projects[script]

    return get


def assert_passes_and_changes_nothing(project, system):
    """In a fresh process, where the libraries are imported inside the view."""
    env = os.environ | {"HF_DATASETS_CACHE": str(project.cache), "HF_HUB_OFFLINE": "1", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", "tests.sandbox.systems", system, sys.executable, "-m", "trainguard", "check"]
    before = state(project.top)
    ran = subprocess.run(
        [*command, "--format", "json", *project.command], cwd=project.folder, env=env, capture_output=True, text=True
    )
    ended = Ended(ran.returncode, json.loads(ran.stdout or "null"), ran.stderr)
    assert state(project.top) == before
    assert ended.report, ended.printed[-3000:]
    if system in SYSTEMS[2:] and project.script in SHELL_WRITES:
        lines = (project.folder / "train.py").read_text().splitlines()
        (line,) = [number for number, text in enumerate(lines, 1) if SHELL_WRITES[project.script] in text]
        assert (ended.status, ended.report["verdict"]) == (2, "incomplete")
        assert ended.reason.startswith(f"train.py:{line}: the script was stopped")
        return
    details = ended.report.get("incomplete_reasons"), ended.report["findings"], ended.printed[-1500:]
    assert (ended.status, ended.report["verdict"]) == (0, "pass"), details
    assert ended.report["coverage"]["rows"] >= 16
    assert "token-id-out-of-range" in ended.report["checked"]


@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_trains_and_saves_when_python_runs_it(script, trained):
    project = trained(script)
    assert project.steps >= 3
    assert any(
        path.suffix in (".safetensors", ".pt") and project.folder / "out" in path.parents for path in project.written
    )


@pytest.mark.slow
@pytest.mark.parametrize("system", SYSTEMS)
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_check_after_a_run_passes_and_keeps_its_output(script, system, trained):
    require(system)
    assert_passes_and_changes_nothing(trained(script), system)


@pytest.mark.parametrize(
    ("script", "system"),
    [
        pytest.param(script, system, marks=() if (script, system) in QUICK else pytest.mark.slow)
        for script in SCRIPTS
        for system in SYSTEMS
    ],
)
def test_a_check_before_any_run_passes_and_leaves_no_cache(script, system, tmp_path):
    require(system)
    assert_passes_and_changes_nothing(Project(tmp_path, script), system)
