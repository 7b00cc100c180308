import json
from contextlib import suppress
from pathlib import Path

import pytest
import yaml

import trainguard
from examples import train
from tests import kit
from trainguard.checks.config.readers.read import read_config
from trainguard.checks.data.readers import tokenized_rows
from trainguard.engine.bad_input import BadInput, Reported
from trainguard.engine.reporter import Reporter
from trainguard.preflight.dialects import TRL_DPO, TRL_SFT
from trainguard.preflight.scan import preparation
from trainguard.preflight.trainer import check_into

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

TRL_0 = trl.__version__.startswith("0.")


def template(condition="true", otherwise=""):
    turn = "{{ 'w5' if m.role == 'user' else 'w6' if m.role == 'assistant' else m.role }} {{ m.content }} </s> "
    loop = "{% for m in messages %}{% if " + condition + " %}" + turn + "{% else %}" + otherwise + "{% endif %}"
    return loop + "{% endfor %}{% if add_generation_prompt %}w6 {% endif %}"


KNOWN = "m.role in ('user', 'assistant')"
COPYING, DROPPING, REJECTING = template(), template(KNOWN), template(KNOWN, "{{ raise_exception('no such role') }}")


def words(count, start=0):
    return " ".join(f"w{10 + (start + index) % 50}" for index in range(count))


def chat(number, roles=("user", "assistant"), keys=("role", "content")):
    return [dict(zip(keys, (role, words(3, number + 7 * turn)), strict=True)) for turn, role in enumerate(roles)]


def chats(*shape, column="messages"):
    return [{column: chat(number, *shape)} for number in range(8)]


def answers(*prompts):
    return [{"prompt": words(size, row), "completion": f" {words(4, row)} </s>"} for row, size in enumerate(prompts)]


def pairs(*prompts):
    return [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": " w7 </s>"} for row in answers(*prompts)]


@pytest.fixture
def recipe(tmp_path):
    def write(rows, chat_template=COPYING, **keys):
        folder, data, path = tmp_path / "model", tmp_path / "rows.jsonl", tmp_path / "recipe.yaml"
        kit.model(max_position_embeddings=128).config.save_pretrained(folder)
        kit.tokenizer(chat_template=chat_template).save_pretrained(folder)
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        values = {
            "model_name_or_path": str(folder),
            "datasets": [{"path": "json", "data_files": str(data)}],
            "output_dir": str(tmp_path / "out"),
            "per_device_train_batch_size": 4,
        }
        path.write_text(yaml.safe_dump(values | keys))
        return read_config(path)

    return write


def prepared(config, dialect=TRL_SFT):
    reporter = Reporter()
    return dialect.build(config, scratch=config.path.parent / "scratch", reporter=reporter), reporter


def misread(config):
    """The finding about the chats, whether or not TRL goes on to fail on them."""
    reporter = Reporter()
    with suppress(Reported):
        TRL_SFT.build(config, scratch=config.path.parent / "scratch", reporter=reporter)
    return kit.only(reporter.report, "chat-role-unknown")


def checked(config, dialect=TRL_SFT):
    job, reporter = prepared(config, dialect)
    return job, check_into(reporter, job.trainer)


def skipped(report):
    return {entry.rule for entry in report.skipped}


def test_a_gpu_recipe_is_checked_without_weights_and_leaves_nothing(recipe, tmp_path):
    trl.TrlParser(trl.SFTConfig)  # It narrows the types of the fields, which must not change how a recipe is read.
    machine = {"attn_implementation": "flash_attention_2", "load_in_4bit": True, "bf16": True}
    outside = {"push_to_hub": True, "report_to": ["wandb"], "dtype": "bfloat16"}
    job, report = checked(recipe(chats(), use_peft=True, packing=True, max_length=32, **machine, **outside))
    assert kit.loud(report) == [] and report.verdict == "pass"
    assert set(job.disabled) == set(machine) and "packed-sample-leak" in skipped(report)
    assert isinstance(job.trainer, trl.SFTTrainer) and job.trainer.model.get_input_embeddings().weight.is_meta
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("keys", [{}, {"use_peft": True}, {"precompute_ref_log_probs": True}])
def test_dpo_needs_no_weights_for_its_reference(recipe, keys):
    _, report = checked(recipe(pairs(*[4] * 8), **keys), TRL_DPO)
    assert kit.loud(report) == [] and report.coverage.rows == 8
    assert "answers-truncated" in report.checked


@pytest.mark.parametrize("keys", [{}, {"packing": True}, {"padding_free": True, "max_length": None}])
def test_the_check_sees_the_batches_of_the_run(recipe, keys):
    config = recipe(chats(), **{"max_length": 32, "bf16": False, "use_cpu": True} | keys)
    trainers = prepared(config)[0].trainer, TRL_SFT.build(config).trainer
    first, second = (built.data_collator(list(built.train_dataset)) for built in trainers)
    assert first.keys() == second.keys() and all(first[key].equal(second[key]) for key in ("input_ids", "labels"))


def test_a_cloned_template_adds_its_tokens_to_a_weightless_model(recipe, tmp_path):
    donor = kit.tokenizer(chat_template=COPYING)
    donor.add_tokens(["<turn>"], special_tokens=True)
    donor.save_pretrained(tmp_path / "donor")
    job, report = checked(
        recipe(chats(), chat_template=None, chat_template_path=str(tmp_path / "donor"), use_peft=True)
    )
    assert job.trainer.model.config.vocab_size == 128 and report.verdict == "pass"


def test_remote_code_needs_the_recipes_trust(recipe, tmp_path):
    config = recipe(chats())
    (tmp_path / "model/config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Own"}}')
    (tmp_path / "model/own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(BadInput, match="custom code"):
        prepared(config)
    assert not (tmp_path / "ran").exists()


def test_evaluation_needs_its_split(recipe):
    with pytest.raises(BadInput, match="Set test_split_size"):
        prepared(recipe(chats(), eval_strategy="epoch"))
    job, _ = prepared(recipe(chats(), eval_strategy="epoch", test_split_size=0.25))
    assert len(job.trainer.eval_dataset) == 2


def test_a_dropped_role_is_found_at_its_line(recipe):
    rows = chats()
    rows[5] = {"messages": chat(5, ("human", "gpt"))}
    config = recipe(rows, DROPPING)
    assert TRL_0 or len(prepared(config)[0].trainer.train_dataset) == 7  # TRL lost the row without a word.
    finding = misread(config)
    assert finding.severity == "error" and finding.location.endswith("rows.jsonl:6")
    assert finding.fix == "Rename the role 'human' to 'user' and 'gpt' to 'assistant' in the dataset"


@pytest.mark.parametrize(
    ("rows", "chat_template", "severity", "effect"),
    [
        (chats(("human", "gpt")), COPYING, "error", "copied"),
        (chats(("User", "assistant")), COPYING, "warning", "copied"),
        (chats(("user", "assistant"), ("role", "text")), COPYING, "error", "unread"),
        (chats(("user", "assistant"), ("from", "value")), COPYING, "error", "unread"),
    ],
)
def test_messages_that_the_template_misreads(recipe, rows, chat_template, severity, effect):
    finding = misread(recipe(rows, chat_template))
    assert (finding.severity, finding.evidence["effect"]) == (severity, effect)


def test_a_rejected_role_is_a_finding(recipe, tmp_path):
    config, reporter = recipe(chats(("human", "gpt")), REJECTING), Reporter()
    with pytest.raises(Reported):
        TRL_SFT.build(config, scratch=tmp_path / "scratch", reporter=reporter)
    assert "no such role" in kit.only(reporter.report, "chat-role-unknown").message


@pytest.mark.parametrize(
    ("rows", "chat_template"),
    [
        (chats(("user", "assistant"), ("from", "value"), column="conversations"), REJECTING),
        (chats(("narrator", "user", "assistant")), COPYING),
        (chats(("user", "gpt")), COPYING.replace("== 'assistant'", "in ('assistant', 'gpt')")),
        ([{"messages": [message | {"id": "x"} for message in chat(0)]}], DROPPING),
    ],
)
def test_chats_that_only_look_foreign(recipe, rows, chat_template):
    report = prepared(recipe(rows, chat_template))[1].report
    assert report.findings == [] and "chat-role-unknown" in report.checked


@pytest.mark.parametrize(("dialect", "make"), [(TRL_SFT, answers), (TRL_DPO, pairs)])
def test_cut_answers_and_the_limit_that_keeps_them(recipe, dialect, make):
    rows = make(*[4] * 7, 10, 10, 20)
    # TRL 0.x keeps the end of a pair by default, and gives each answer one more stop token.
    keys, enough = ({"truncation_mode": "keep_start"}, 26) if TRL_0 and dialect is TRL_DPO else ({}, 25)
    job, reporter = prepared(recipe(rows, max_length=12, **keys), dialect)
    assert len(job.trainer.train_dataset) == (10 if TRL_0 else 9)
    finding = kit.only(reporter.report, "answers-truncated")
    assert finding.severity == "warning" and reporter.report._summary["train"]["truncated"] == 0.3
    assert [finding.evidence[key] for key in ("cut", "lost", "limit_for_99_percent")] == [3, 1, enough]
    fixed = prepared(recipe(rows, max_length=enough, **keys), dialect)[1].report
    assert fixed.findings == [] and "answers-truncated" in fixed.checked


def test_losing_most_answers_is_an_error_with_packing_too(recipe):
    _, reporter = prepared(recipe(answers(4, 20, 20), max_length=12, packing=True))
    assert kit.only(reporter.report, "answers-truncated").severity == "error"


@pytest.mark.parametrize(
    ("rows", "keys"),
    [(answers(20, 20), {"packing": True, "packing_strategy": "wrapped"}), ([{"text": words(30)}] * 2, {})],
)
def test_long_rows_that_lose_no_answer(recipe, rows, keys):
    job, reporter = prepared(recipe(rows, max_length=12, **keys))
    report = reporter.report
    assert report.findings == []
    check_into(reporter, job.trainer)
    assert "answers-truncated" in {*report.checked, *(entry.rule for entry in report.not_applicable)}


def test_a_built_trainer_has_its_roles_judged_and_its_cuts_skipped(tmp_path):
    built = trl.SFTTrainer(
        kit.model(),
        kit.arguments(tmp_path, trl.SFTConfig),
        train_dataset=datasets.Dataset.from_list(chats(("human", "gpt"))),
        processing_class=kit.tokenizer(chat_template=COPYING),
    )
    report = trainguard.check(built)
    assert "chat-role-unknown" in kit.loud(report) and "answers-truncated" in skipped(report)


@pytest.mark.hub
@pytest.mark.parametrize(("dialect", "name"), [(TRL_SFT, "sft"), (TRL_DPO, "dpo")])
def test_the_shipped_recipes_are_quiet(dialect, name, tmp_path):
    reporter = Reporter()
    job = dialect.build(read_config(Path(f"configs/smollm2-{name}-lora.yaml")), scratch=tmp_path, reporter=reporter)
    assert kit.loud(check_into(reporter, job.trainer)) == [] and job.unread == []


@pytest.mark.parametrize("entry", ["json", {"path": 3}, {"path": "json", "data_file": "rows.jsonl"}])
def test_a_malformed_mixture_is_named_at_its_line(recipe, entry):
    with pytest.raises(BadInput, match=r"recipe.yaml:1: "):
        prepared(recipe(chats(), datasets=[entry]))


@pytest.mark.parametrize(("dialect", "rows"), [(TRL_SFT, chats()), (TRL_DPO, pairs(*[4] * 8))])
def test_the_example_trains_from_a_recipe(recipe, dialect, rows, tmp_path):
    config = recipe(rows, max_steps=2, bf16=False, use_cpu=True, report_to="none", save_strategy="no")
    assert train.main([str(config.path), "--dialect", dialect.name]) == 0
    assert kit.saved_report(tmp_path / "out")["verdict"] == "pass"


def long_chats(*sizes):
    """Each has a question and an answer of these sizes, and four more tokens."""
    turns = ((words(asked, row), words(answered, row + 7)) for row, (asked, answered) in enumerate(sizes))
    return [{"messages": [{"role": "user", "content": a}, {"role": "assistant", "content": b}]} for a, b in turns]


@pytest.mark.parametrize(
    ("sizes", "severity", "lost"),
    [
        ([(2, 2), (8, 9), (9, 2), (20, 2)], "warning", 2),
        ([(2, 2), *[(20, 2)] * 3], "error", 3),
        ([(2, 20)] * 3, "warning", 0),
    ],
)
def test_chats_without_a_mask_can_lose_their_whole_answer(recipe, sizes, severity, lost):
    finding = kit.only(prepared(recipe(long_chats(*sizes), max_length=12))[1].report, "answers-truncated")
    assert (finding.severity, finding.evidence["cut"], finding.evidence["lost"]) == (severity, 3, lost)
    assert finding.message.endswith(f"{lost} of them lose the whole answer") == bool(lost)


def test_of_many_long_chats_a_sample_is_tokenized_again(recipe, monkeypatch):
    calls, original = [], preparation.answer_start
    monkeypatch.setattr(tokenized_rows, "MAX_RENDERED_CHATS", 4)
    monkeypatch.setattr(preparation, "answer_start", lambda *given: calls.append(1) or original(*given))
    report = prepared(recipe(long_chats(*[(20, 2), (20, 2), (20, 2), (2, 30)] * 5), max_length=12))[1].report
    finding = kit.only(report, "answers-truncated")
    assert (len(calls), finding.severity) == (4, "error")
    assert finding.message.endswith("about 15 of them lose the whole answer")


def test_chats_that_keep_their_end_lose_only_their_prompt(recipe):
    if TRL_0:
        pytest.skip("its SFTConfig has no truncation_mode")
    report = prepared(recipe(long_chats(*[(20, 2)] * 3), max_length=12, truncation_mode="keep_end"))[1].report
    kit.quiet(report, "answers-truncated")


@pytest.mark.parametrize(("ending", "severity"), [("</s>", "note"), ("", "warning")])
def test_an_eos_token_that_no_row_has(recipe, ending, severity):
    _, report = checked(recipe(chats(), COPYING.replace("</s>", ending), eos_token="<mask>"))
    finding = kit.only(report, "stop-token-not-trained")
    assert finding.severity == severity and "eos_token is '<mask>'" in finding.message
    assert ("Set eos_token to '</s>'" in finding.fix) == bool(ending)


@pytest.mark.parametrize(
    ("rows", "chat_template", "keys"),
    [
        (chats(), COPYING.replace("</s>", "<mask>"), {}),
        (chats(), COPYING.replace("</s>", "{{ '<mask>' if loop.last else '</s>' }}"), {}),
        ([{"text": f"{words(5, row)} </s> "} for row in range(8)], COPYING, {}),
        ([{"text": words(200)}], COPYING, {"packing": True, "packing_strategy": "wrapped", "max_length": 12}),
    ],
)
def test_an_eos_token_that_ends_the_rows(recipe, rows, chat_template, keys):
    kit.quiet(checked(recipe(rows, chat_template, eos_token="<mask>", **keys))[1], "stop-token-not-trained")
