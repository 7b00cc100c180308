import json
from pathlib import Path

import datasets
import pytest
import torch

from trainguard.checks.config.readers.read import read_config
from trainguard.core.settings import resolve
from trainguard.engine.bad_input import BadInput, EmptySplit, Reported
from trainguard.engine.reporter import Reporter
from trainguard.preflight.dialects import LANGUAGE_MODELING

ROOT = Path(__file__).parents[2]
TEXT = ROOT / "examples/assets/lighthouse.txt"
LINES = TEXT.read_text().splitlines()


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)

    def build(*overrides, recipe="tiny-causal", weights=False, **options):
        local = [f"output_dir={tmp_path / 'out'}", f"cache_dir={tmp_path / 'cache'}"]
        config = read_config(Path(f"configs/{recipe}.yaml"), [*local, *overrides])
        return LANGUAGE_MODELING.build(config, scratch=None if weights else tmp_path / "scratch", **options)

    return build


def test_the_checked_model_has_no_weights_and_keeps_its_ties(build, tmp_path):
    model = build(recipe="tiny-masked").trainer.model
    assert {parameter.device.type for parameter in model.parameters()} == {"meta"}
    assert {buffer.device.type for buffer in model.buffers()} == {"cpu"}
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    assert not (tmp_path / "out").exists()


def test_causal_blocks_are_the_text_after_the_validation_share(build):
    trainer = build().trainer
    held_out = datasets.load_dataset("text", data_files=str(TEXT), split="train[:5%]").num_rows
    ids = [token for line in LINES[held_out:] for token in trainer.processing_class(line + "\n")["input_ids"]]
    assert [row["input_ids"] for row in trainer.train_dataset] == [ids[i : i + 32] for i in range(0, len(ids) - 31, 32)]
    assert all(row["labels"] == row["input_ids"] for row in trainer.train_dataset)
    assert trainer.processing_class.decode(trainer.eval_dataset[0]["input_ids"]).startswith("The keeper of the")


@pytest.mark.parametrize("recipe", ["tiny-causal", "tiny-masked"])
def test_training_gets_what_was_checked(build, recipe):
    checked, trained = build(recipe=recipe).trainer, build(recipe=recipe, weights=True).trainer
    assert list(checked.train_dataset) == list(trained.train_dataset)
    shapes = [{name: (p.shape, p.dtype) for name, p in t.model.named_parameters()} for t in (checked, trained)]
    assert shapes[0] == shapes[1]


def test_saved_weights_are_trained_from(build, tmp_path):
    first = build("seed=1", weights=True).trainer
    first.save_model(tmp_path / "saved")
    second = build("seed=2", f"model_name_or_path={tmp_path / 'saved'}", weights=True).trainer
    assert all(map(torch.equal, first.model.parameters(), second.model.parameters()))


def test_masked_line_by_line(build):
    trainer = build(
        "pad_to_max_length=true", "mlm_probability=0.3", "max_train_samples=7", recipe="tiny-masked"
    ).trainer
    assert [len(row["input_ids"]) for row in trainer.train_dataset] == [64] * 7
    assert trainer.data_collator.mlm_probability == 0.3


def test_architectures_decides_the_objective(build, tmp_path):
    config = json.loads((ROOT / "examples/assets/tiny-masked/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"architectures": ["BertLMHeadModel"]}))
    job = build(f"model_name_or_path={tmp_path}", recipe="tiny-masked")
    assert type(job.trainer.model).__name__ == "BertLMHeadModel"
    assert any("'mlm_probability' has no effect" in reason for reason in job.unread)


def test_a_stream_and_a_named_data_set_give_the_rows_of_the_file(build, tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set/train.jsonl").write_text("".join(json.dumps({"text": line + "\n"}) + "\n" for line in LINES))
    whole = ["validation_split_percentage=0", "do_eval=false"]
    rows = list(build(*whole).trainer.train_dataset)
    assert list(build(*whole, "streaming=true").trainer.train_dataset) == rows
    assert list(build(*whole, f"dataset_name={tmp_path / 'set'}").trainer.train_dataset) == rows


def test_what_this_machine_lacks_is_switched_off(build):
    hardware = ["bf16=true", "tf32=true", "deepspeed=ds.json", "torch_compile=true"]
    services = ["push_to_hub=true", "report_to=wandb", "use_cpu=false"]
    job = build(*hardware, *services, "attn_implementation=flash_attention_2")
    assert job.disabled == ["bf16", "tf32", "deepspeed", "torch_compile", "attn_implementation"]
    assert (job.trainer.args.push_to_hub, job.trainer.args.report_to) == (False, [])
    assert build("fsdp=full_shard").disabled == ["fsdp"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["bf16=true", "fp16=true"], "cannot both"),
        (["dtype=half"], "dtype must be"),
        (["block_size=0"], "at least 1"),
        (["streaming=true", "max_steps=-1"], "max_steps"),
        (["model_name_or_path=examples/assets/tiny-masked"], "tokenizer_name"),
        (["model_name_or_path=examples"], "no config.json"),
        (["train_file=README.md"], "ends in"),
    ],
)
def test_jobs_that_cannot_be_built(build, overrides, message):
    with pytest.raises(BadInput, match=message):
        build(*overrides)


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("name", "content"),
    [("a.txt", ""), ("a.txt", "short\n"), ("a.csv", "text\n"), ("a.json", "[]"), ("a.jsonl", "\n"), ("a.csv", "\n")],
)
def test_empty_data(build, tmp_path, name, content, streaming):
    (tmp_path / name).write_text(content)
    with pytest.raises(EmptySplit, match="empty"):
        build(f"train_file={tmp_path / name}", f"streaming={streaming}", reporter=Reporter())


def test_blank_lines_are_no_rows(build, tmp_path):
    (tmp_path / "a.txt").write_text("\n \n")
    with pytest.raises(EmptySplit, match="blank"):
        build(f"train_file={tmp_path / 'a.txt'}", recipe="tiny-masked")


@pytest.mark.parametrize(
    ("content", "message"), [('{"text": "a"}\n{oops\n', "cannot load"), ('{"id": 1}\n', "not text")]
)
def test_unreadable_data_is_not_called_empty(build, tmp_path, content, message):
    (tmp_path / "a.jsonl").write_text(content)
    with pytest.raises(BadInput, match=message):
        build(f"train_file={tmp_path / 'a.jsonl'}")


def test_the_problems_of_both_files_are_found_in_one_run(build, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n{oops\n')
    (tmp_path / "b.csv").write_text("Topic,Text\nnews,Tea is at four.\n")
    reporter = Reporter()
    with pytest.raises(Reported):
        build(f"train_file={tmp_path / 'a.jsonl'}", f"validation_file={tmp_path / 'b.csv'}", reporter=reporter)
    assert [(finding.rule, finding.split, Path(finding.location).name) for finding in reporter.report.findings] == [
        ("data-file-unreadable", "train", "a.jsonl:2"),
        ("column-missing", "eval", "b.csv:1"),
    ]


def test_without_the_finding_the_first_column_is_trained_on(build, tmp_path):
    (tmp_path / "a.csv").write_text("Topic,Text\n" + "lamp,The keeper slept.\n" * 100)
    trainer = build(
        f"train_file={tmp_path / 'a.csv'}", "do_eval=false", reporter=Reporter(resolve(ignore=["column-missing"]))
    ).trainer
    assert trainer.processing_class.decode(trainer.train_dataset[0]["input_ids"]).startswith("lamplamp")


@pytest.mark.parametrize("streaming", [False, True])
def test_examining_healthy_data_changes_no_row(build, streaming):
    reporter = Reporter()
    examined = build(f"streaming={streaming}", reporter=reporter).trainer
    assert list(examined.train_dataset) == list(build(f"streaming={streaming}").trainer.train_dataset)
    assert reporter.report.findings == []


def test_a_check_loads_weights_when_asked(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    config = read_config(Path("configs/tiny-causal.yaml"), [f"cache_dir={tmp_path}"])
    model = LANGUAGE_MODELING.build(config, scratch=tmp_path / "scratch", weights=True).trainer.model
    assert {parameter.device.type for parameter in model.parameters()} == {"cpu"}
