"""The comparison of hand-built records."""

import json
from copy import deepcopy
from math import nan
from pathlib import Path

import numpy as np
import pytest

from tests.checks.results.simulated import classes, held_out, results_of, tokens, train
from trainguard.core.differences import ComparedRun, Difference, RunDiff
from trainguard.core.results.storage import stored
from trainguard.records.diff import diff, not_compared
from trainguard.records.diff.data import sample_note
from trainguard.records.diff.results import figures, side_by_side
from trainguard.records.diff.rows import row_change
from trainguard.records.diff.saved_values import SavedValues
from trainguard.records.history import with_evaluation
from trainguard.records.record import Record
from trainguard.records.sections import (
    DataInfo,
    Evaluated,
    Lengths,
    ModelInfo,
    Moments,
    Phrase,
    RowHashes,
    RunHistory,
    RunInfo,
    Split,
    TokenInfo,
    Tokens,
    Weight,
)
from trainguard.records.weights import have_same_values
from trainguard.render.diff_text import diff_json, diff_text, parting_line

ROWS = list(range(40))
NAMES = [f"layers.{layer}.{part}.weight" for layer in range(2) for part in ("up", "down")] + ["head.weight"]


def hashes(inputs=ROWS, targets=ROWS, *, whole=True):
    return RowHashes(list(range(len(inputs))), list(inputs), list(targets), whole)


def weights(seed):
    rng = np.random.default_rng(seed)
    return {name: Weight([4, 4], "trained", [4, 4], None, rng.normal(size=16).astype("float32")) for name in NAMES}


@pytest.fixture
def a():
    arguments = {"output_dir": "a", "learning_rate": 1e-3, "seed": 42, "optim": "adamw_torch", "logging_steps": 5}
    return Record(
        time=1.0,
        step=20,
        run=RunInfo(
            arguments | {"max_length": 64, "deepspeed": "/home/p/ds.json", "fsdp_config": {"xla": False}},
            defaults=["seed", "optim"],
            optimizer={"learning_rate": 1e-3},
            code={"trainer": "Trainer"},
            versions={"torch": "2.8.0", "transformers": "4.57.1"},
            device="cpu",
            output_dir="/home/p/a",
        ),
        model=ModelInfo("Net", base="/home/p/base", dtype="float32", weights=weights(1), start_weights=weights(0)),
        data=DataInfo({"train": Split(40, {"raw": hashes(), "encoded": hashes()}, lengths=Lengths(2, 5, 5.0, 9))}),
        tokens=TokenInfo(Tokens("base", 64, {"eos_token": 2}, {"</s>": 2}, ["hi"], [[7]], "t1", "user: Q")),
        history=RunHistory(
            [(step, 4 / step, 1.0) for step in range(1, 21)],
            [(step, 1e-3) for step in range(1, 21)],
            [Evaluated(20, "eval", {"eval_loss": 0.5, "eval_runtime": 1.0, "eval_steps_per_second": 3.0})],
        ),
    )


@pytest.fixture
def b(a):
    return deepcopy(a)


def changes(a, b):
    return [(each.section, each.name) for each in diff(a, b) if each.section != "results" and not each.follows_from]


def drift(record, share, since):
    record.history.losses = [(s, loss * (1 + share if s >= since else 1), n) for s, loss, n in record.history.losses]


def test_places_names_and_speeds_are_no_differences(a, b):
    b.run.arguments |= {"output_dir": "b", "run_name": "b", "hub_model_id": "me/b", "deepspeed": "/mnt/q/ds.json"}
    b.run.output_dir, b.run.command, b.model.base, b.time = "/mnt/q/b", ["train.py", "b"], "/mnt/q/base", 2.0
    b.history.evaluations[0].metrics |= {"eval_runtime": 9.0, "eval_steps_per_second": 1.0}
    assert (diff(a, b), not_compared(a, b)) == ([], {})


def test_the_results_come_last_with_the_first_step_that_differs(a, b):
    b.run.arguments |= {"learning_rate": 1e-2, "logging_steps": 1}
    b.run.optimizer["learning_rate"] = 1e-2
    drift(b, 0.1, since=4)
    names = ["learning_rate", "logging_steps", "final training loss", "loss at step 4"]
    assert [each.name for each in diff(a, b)] == names
    assert diff(a, b, ["settings"])[0] == Difference("settings", "learning_rate", 1e-3, 1e-2)


def test_an_argument_that_the_optimizer_ignores_is_marked(a, b):
    b.run.arguments["learning_rate"] = 1e-2
    assert diff(a, b)[0].note == "without effect: both optimizers have 0.001"


def test_a_schedule_that_no_setting_explains_is_a_change(a, b):
    b.history.rates[6] = (7, 0.0)
    assert diff(a, b) == [Difference("settings", "learning rate schedule", 1e-3, 0.0, "at step 7")]


def test_an_upgrade_comes_before_all_that_it_changes(a, b):
    b.run.versions |= {"torch": "2.9.0", "transformers": "5.0.0"}
    b.run.arguments |= {"optim": "adamw_torch_fused", "new_flag": 3, "fsdp_config": None}
    b.run.defaults.append("new_flag")
    b.model.dtype, b.data.splits["train"].hashes["encoded"] = "bfloat16", hashes(range(100, 140))
    b.model.start_weights["head.weight"] = weights(5)["head.weight"]
    assert changes(a, b) == [("versions", "transformers"), ("versions", "torch")]
    effects = {each.name: each.note for each in diff(a, b) if each.follows_from == "transformers"}
    assert effects.keys() == {"optim", "dtype", "train encoding", "initial weights"}
    assert effects["optim"] == "the default has changed"


def test_a_setting_that_the_user_changed_is_not_blamed_on_an_upgrade(a, b):
    b.run.versions["transformers"], b.run.arguments["max_length"] = "5.0.0", 8
    b.data.splits["train"].hashes["encoded"] = hashes(targets=[0] * 40)
    a.run.arguments["loss_type"], b.run.arguments["loss_type"] = "nll", "chunked_nll"
    assert changes(a, b) == [("settings", "max_length"), ("versions", "transformers"), ("settings", "loss_type")]


def test_an_option_that_only_one_optimizer_has(a, b):
    b.run.optimizer["optimizer.momentum"] = 0.9
    assert diff(a, b) == [Difference("settings", "optimizer.momentum", None, 0.9)]


@pytest.mark.parametrize("kinds", [["encoded"], ["raw", "encoded"]], ids=["ids only", "text with the template in it"])
def test_a_template_comes_before_the_rows_that_it_changes(a, b, kinds):
    b.tokens.tokenizer.template, b.tokens.tokenizer.rendered = "t2", "### Q"
    a.data.splits["train"].hashes = {kind: hashes() for kind in kinds}
    b.data.splits["train"].hashes = {kind: hashes(range(100, 140)) for kind in kinds}
    b.data.splits["train"].lengths = Lengths(4, 7, 7.0, 11)
    assert changes(a, b) == [("tokens", "chat template")]


def test_a_template_does_not_explain_shifted_answers(a, b):
    b.tokens.tokenizer.template, b.tokens.tokenizer.rendered = "t2", "### Q"
    b.data.splits["train"].hashes["raw"] = hashes(targets=range(1, 41))
    assert changes(a, b) == [("data", "train targets"), ("tokens", "chat template")]


def test_rows_that_truncation_drops_follow_from_the_limit(a, b):
    b.run.arguments["max_length"] = 7
    b.data.splits["train"] = Split(30, {"raw": hashes(ROWS[:30], ROWS[:30])}, lengths=Lengths(2, 5, 5.0, 7))
    assert changes(a, b) == [("settings", "max_length")]
    b.run.arguments["max_length"] = 32
    assert changes(a, b) == [("data", "train rows"), ("settings", "max_length")]


def test_a_template_that_prints_the_date_is_the_same(a, b):
    b.tokens.tokenizer.rendered = "Tuesday. user: Q"
    assert diff(a, b) == []


def test_the_same_rows_with_other_labels_are_a_matter_of_tokens(a, b):
    b.data.splits["train"].hashes["encoded"] = hashes(targets=range(100, 140))
    assert changes(a, b) == [("tokens", "train labels")]


def test_random_masks_do_not_come_before_the_change(a, b):
    a.data.splits["train"].hashes["batches"] = hashes(whole=False)
    b.data.splits["train"].hashes["batches"] = hashes(range(100, 140), range(100, 140), whole=False)
    a.model.settings["config.dropout"], b.model.settings["config.dropout"] = 0.0, 0.1
    assert changes(a, b) == [("model", "config.dropout"), ("tokens", "train batches")]


def test_a_seed_explains_another_order_and_another_new_head(a, b):
    b.run.arguments["seed"], b.run.defaults = 1, ["optim"]
    b.data.splits["train"].hashes = {"raw": hashes(ROWS[::-1], ROWS[::-1])}
    b.model.start_weights["head.weight"] = weights(5)["head.weight"]
    assert changes(a, b) == [("settings", "seed")]


def test_weights_that_were_drawn_before_the_seed_was_set(a, b):
    b.model.start_weights["head.weight"] = weights(5)["head.weight"]
    (found,) = diff(a, b)
    assert (found.name, "call set_seed" in found.note) == ("initial weights", True)


def test_another_base_is_known_by_its_weights(a, b):
    b.model.start_weights, b.tokens.tokenizer.size = weights(5), 70
    assert changes(a, b) == [("model", "base weights")]
    b.model.base = "other/base"
    assert changes(a, b) == [("model", "base model")]


def test_frozen_tensors_are_named_by_their_module(a, b):
    for name in NAMES[:2]:
        b.model.weights[name].role = "frozen"
    assert diff(a, b) == [Difference("model", "trained parameters", 80, 48, "frozen only in B: layers.0")]


def test_pixels_on_another_scale(a, b):
    a.tokens.media = {"pixel_values": Moments([3, 8, 8], -1, 1, 0.0, 0.5)}
    b.tokens.media = {"pixel_values": Moments([3, 8, 8], -1, 1, 0.1, 0.6)}
    assert diff(a, b) == []
    b.tokens.media = {"pixel_values": Moments([3, 8, 8], 0, 255, 120.0, 60.0)}
    assert changes(a, b) == [("tokens", "pixel_values")]


@pytest.mark.parametrize(
    ("new", "part", "words"),
    [
        (hashes(targets=range(1, 41)), "targets", "shifted by 1 row (row n of B has that of row n+1 of A)"),
        (hashes(targets=ROWS[:20] + ROWS[18:38]), "targets", "shifted by 2 rows"),
        (hashes(targets=ROWS[::-1]), "targets", "shuffled among the rows"),
        (hashes(targets=[99, *ROWS[1:]]), "targets", "but 1 of 40 rows have another target"),
        (hashes(ROWS[::-1], range(100, 140)), "targets", "but 40 of 40 compared rows have another target"),
        (hashes(ROWS[-2::-1], ROWS[:0:-1]), "content", "39 only in B, of which 39 have an input of A with another"),
        (hashes(range(100, 140)), "inputs", "the targets are the same"),
        (hashes(ROWS[::-1], ROWS[::-1]), "order", "another order"),
        (hashes(ROWS + [0] * 9, ROWS + [0] * 9), "content", "9 only in B; repeated rows: 0 in A, 9 in B"),
        (hashes(range(9, 49), range(9, 49), whole=False), "content", "40 of 40 sampled rows differ; another order"),
        (RowHashes(list(range(50, 90)), ROWS, ROWS), "order", "another order"),
    ],
)
def test_how_rows_differ(new, part, words):
    change = row_change(hashes(), new)
    assert (change.part, words in change.note) == (part, True), change


def test_a_few_flipped_classes_are_no_shift():
    old = [n % 2 for n in ROWS]
    new = [1 - label if n in (2, 8, 20, 26, 30) else label for n, label in enumerate(old)]
    assert not row_change(hashes(targets=old), hashes(targets=new)).is_mismatch


@pytest.mark.parametrize(
    ("device", "share", "since", "differs"),
    [("cuda", 0.02, 8, False), ("cuda", 0.2, 8, True), ("cuda", 0.02, 1, True), ("cpu", 0.02, 8, True)],
)
def test_rounding_on_an_accelerator_is_no_difference(a, b, device, share, since, differs):
    a.run.device = b.run.device = device
    drift(b, share, since)
    assert [each.name for each in diff(a, b)][-1:] == [f"loss at step {since}"] * differs


def test_a_loss_of_nan_equals_only_itself(a, b):
    drift(b, nan, since=9)
    assert diff(a, b)[-1].name == "loss at step 9"
    assert diff(b, deepcopy(b)) == []


def test_the_figures_are_those_of_the_weights_that_were_kept(a):
    a.history.evaluations.insert(0, Evaluated(10, "eval", {"eval_loss": 0.25}))
    assert figures(a, a.results())["eval_loss"] == 0.5
    a.best_step = 10
    assert figures(a, a.results())["eval_loss"] == 0.25


def test_the_counted_figure_has_its_baseline_and_is_not_repeated(a):
    a.history.results = json.loads(json.dumps(stored(results_of(held_out(20, classes([57, 3], [7, 33]))))))
    assert list(side_by_side(a, a).items())[-2:] == [
        ("accuracy (eval)", (0.9, 0.9)),
        ("baseline accuracy (eval)", (0.6, 0.6)),
    ]
    a.history.evaluations[0].metrics["eval_accuracy"] = 0.9
    assert list(side_by_side(a, a))[-2:] == ["eval_accuracy", "baseline accuracy (eval)"]


def test_an_end_of_the_prompts_that_is_unknown_is_no_difference(a, b):
    b.tokens.tokenizer.template, b.tokens.tokenizer.rendered = "t2", "Q"
    a.tokens.prompt_start, a.tokens.prompt_end = Phrase([5], "user:"), Phrase([6], "bot:")
    assert [(each.name, each.b) for each in diff(a, b)[1:]] == [("start of the prompts", "")]


def test_training_the_prompts_too_changes_the_share_in_the_loss_and_not_their_end(a, b):
    a.run.arguments |= {"eos_token": None, "assistant_only_loss": True}
    b.run.arguments |= {"eos_token": "<end>", "assistant_only_loss": False}
    b.tokens.tokenizer.special["eos_token"] = 3
    a.data.splits["train"].trained_share, b.data.splits["train"].trained_share = 0.3, 1.0
    a.tokens.prompt_end, b.tokens.prompt_end = Phrase([2, 6, 7], "</s><turn>bot"), Phrase([2, 6], "</s><turn>")
    assert {each.name: each.follows_from for each in diff(a, b)} == {
        "eos_token": None,
        "assistant_only_loss": None,
        "eos_token_id": "eos_token",
        "train share of tokens in the loss": "assistant_only_loss",
    }


@pytest.mark.parametrize(("loss", "entropy"), [(1.0, 0.2), (1.5, None)], ids=["the same rows", "other rows"])
def test_an_evaluation_after_training_leaves_no_metric_of_an_earlier_step(a, loss, entropy):
    logged = [Evaluated(step, "eval", {"eval_loss": 20 / step, "eval_entropy": 4 / step}) for step in (10, 20)]
    a.history.evaluations = with_evaluation(logged, Evaluated(20, "eval", {"eval_loss": loss}))
    assert (figures(a, a.results())["eval_loss"], figures(a, a.results()).get("eval_entropy")) == (loss, entropy)


def test_what_a_record_lacks_is_not_compared(a, b):
    b.run = b.history = b.tokens.tokenizer = None
    b.data.splits["train"].hashes = {}
    assert diff(a, b) == []
    assert not_compared(a, b) == {
        part: ["B"] for part in ("tokenizer", "settings", "versions", "results", "train rows")
    }


def test_a_base_with_a_merged_adapter_is_another_base(a, b):
    b.model.base, b.model.start_weights["head.weight"] = "/home/p/copy", weights(5)["head.weight"]
    assert changes(a, b) == [("model", "initial weights")]
    b.model.start_weights[NAMES[0]] = weights(5)[NAMES[0]]
    assert changes(a, b) == [("model", "base model")]


def test_a_layer_that_stands_still_is_a_change_if_nothing_else_explains_it(a, b):
    b.model.weights |= {name: b.model.start_weights[name] for name in NAMES[:2]}
    assert diff(a, b) == [Difference("model", "updated parameters", 80, 48, "never updated in B: layers.0")]
    b.run.optimizer["learning_rate"] = 1e-12
    assert changes(a, b) == [("settings", "learning_rate")]


def test_answers_that_are_shifted_while_they_are_encoded(a, b):
    b.data.splits["train"].hashes["encoded"] = hashes(targets=range(1, 41))
    (found,) = diff(a, b)
    assert (found.section, found.name, "shifted by 1 row" in found.note) == ("data", "train targets", True)


def test_classes_that_swap_their_ids_are_not_shuffled(a, b):
    classes = np.random.default_rng(0).permutation([0, 1] * 20)
    for record, targets, names in ((a, classes, ["no", "yes"]), (b, 1 - classes, ["yes", "no"])):
        record.data.splits["train"].hashes = {"raw": hashes(targets=targets.tolist())}
        record.tokens.label_names = names
    assert changes(a, b) == [("tokens", "label names")]
    assert diff(a, b)[1].note.endswith("the classes are numbered differently")


def test_drift_in_a_long_run_is_not_an_early_difference(a, b):
    for record in (a, b):
        record.run.device = "cuda"
        record.history.losses = [(1 + 128 * n, 1.0, 1.0) for n in range(20)]
    drift(b, 0.02, since=100)
    assert diff(a, b) == []


def test_a_sample_of_the_rows_is_called_one(a, b):
    assert not sample_note(a, b)
    a.data.splits["train"] = b.data.splits["train"] = Split(5000, {"raw": hashes(whole=False)})
    assert "a sample of 40 rows" in sample_note(a, b)


def test_weights_of_nan_are_the_same_weights(a, b):
    for record in (a, b):
        record.model.weights["head.weight"].values[:] = nan
    assert have_same_values(a.model.weights, b.model.weights)


@pytest.mark.parametrize("start", [10**30, float("inf")])
def test_a_damaged_model_file_matches_no_record(a, tmp_path, start):
    header = json.dumps({"w": {"data_offsets": [start, start + 64]}}).encode()
    (tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    assert SavedValues(tmp_path).gap(a) is None


@pytest.mark.parametrize(
    ("step", "end"),
    [(2, "1 and 2"), (3, "(step 2 could not be compared)"), (9, "(steps 2 to 8 could not be compared)")],
)
def test_the_first_step_that_differs_is_known_only_as_well_as_the_curves(step, end):
    runs = (ComparedRun(Path("run"), "out", 1e9, 20, None, {"loss": [(1, 3.0), (step, loss)]}) for loss in (1.0, 2.0))
    assert parting_line(RunDiff(*runs, [], {}, step, {})).endswith(end)


def test_a_name_cannot_add_a_line():
    text = diff_text(shown(Difference("tokens", "vocabulary size", 64, 65, "only in B: \nnothing differs")))
    assert "only in B: \\nnothing differs" in text


def shown(*differences, lacking=None):
    run = ComparedRun(Path("run"), "out", 1e9, 20)
    return RunDiff(run, run, list(differences), {"loss": (nan, 1.0)}, None, lacking or {})


def test_nothing_differs_only_if_all_was_compared():
    assert diff_text(shown()).endswith("\nnothing differs")
    assert "nothing differs" not in diff_text(shown(lacking={"data": "A did not record it"}))


def test_counts_signs_and_versions_read_well():
    found = [("model", "trained parameters", 128064, 86976), ("tokens", "end", ".", ""), ("versions", "trl", "1", "2")]
    text = diff_text(shown(*(Difference(*each) for each in found)))
    assert all(words in text for words in ("128,064 -> 86,976", '"." -> ""', "the version of trl")), text


def test_long_values_are_shown_where_they_differ_and_stay_text():
    secret = "hf_" + "a1" * 17
    result = shown(Difference("tokens", "chat template", "x" * 900 + "one\x1b[2J", "x" * 900 + f"two {secret}"))
    text = diff_text(result)
    assert ("xone\\x1b[2J" in text, "xtwo ***" in text, len(text) < 500) == (True, True, True)
    assert secret not in diff_json(result)
    assert json.loads(diff_json(result))["results"] == {"loss": {"a": "nan", "b": 1.0}}


def test_a_run_that_was_evaluated_shows_its_training_baseline_too(a, b):
    a.history.results = stored(results_of(train(20, tokens(2))))
    b.history.results = stored(results_of(train(20, tokens(2)), held_out(20, tokens(2, entropy=5.0))))
    shown = side_by_side(a, b)
    assert (shown["baseline loss (train)"], shown["baseline loss (eval)"]) == ((6, 6), (None, 5))


@pytest.mark.parametrize(("strategy", "cause"), [("epoch", "eval_strategy"), ("no", None)])
def test_do_eval_follows_from_eval_strategy(a, b, strategy, cause):
    a.run.arguments |= {"do_eval": False, "eval_strategy": "no"}
    b.run.arguments |= {"do_eval": True, "eval_strategy": strategy}
    assert {each.name: each.follows_from for each in diff(a, b)}["do_eval"] == cause
