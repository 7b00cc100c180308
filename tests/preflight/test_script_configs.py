"""What `check` says about a config of Transformers' scripts. `test_agreement.py` shows that the verdicts are right."""

import shutil
from types import SimpleNamespace

import pytest

from tests.preflight import jobs
from tests.preflight.jobs import files

pytestmark = pytest.mark.usefixtures("in_jobs_folder")

EVALUATING = {"eval_strategy": "epoch"}


def check(config):
    return jobs.check(config, "--ignore", "layout,labels,update")  # They take most of the time.


def labelled(rows="two", **keys):
    return files("bert", rows, max_seq_length=32, **keys)


def only(report, rule):
    (finding,) = [finding for finding in report["findings"] if finding["rule"] == rule]
    return finding


def test_a_metric_that_the_script_lacks_is_named_with_those_that_it_has():
    finding = only(check(labelled(metric_for_best_model="f1", **EVALUATING)), "eval-would-fail")
    assert finding["message"].endswith("run_glue.py reports only loss, accuracy")
    assert finding["location"] == "job.json:6"
    summaries = files("t5", "summaries", metric_for_best_model="rougeL", **EVALUATING)
    assert only(check(summaries), "eval-would-fail")["fix"] == "Set predict_with_generate: true"


def test_the_names_of_an_unknown_metric_are_not_guessed():
    report = check(labelled(metric_name="owner/metric", metric_for_best_model="score", **EVALUATING))
    assert report["verdict"] == "pass"
    assert any(entry["rule"] == "eval-would-fail" and "'score'" in entry["reason"] for entry in report["skipped"])


def test_a_metric_for_two_classes_on_three():
    assert only(check(labelled("three", metric_name="f1", do_eval=True)), "eval-would-fail")["severity"] == "error"


def test_an_unseen_label_is_named_with_its_rows():
    finding = only(check(labelled() | {"validation_file": "three-held.json"}), "label-out-of-range")
    assert (finding["split"], finding["rows"], finding["evidence"]["labels"]) == ("eval", [2, 5, 8, 11], ["'Yes'"])


def test_a_missing_text_column_names_the_key_that_chooses_another():
    finding = only(check(labelled("reviews", metric_name="accuracy")), "column-missing")
    assert "'sentence'" in finding["message"] and finding["fix"].endswith("or set text_column_names")


def test_the_test_file_is_read():
    report = check(labelled(do_predict=True, test_file="broken.json"))
    assert only(report, "data-file-unreadable")["location"] == "broken.json:2"
    finding = only(check(labelled(do_predict=True, test_file="absent.json")), "data-file-unreadable")
    assert "absent.json" in finding["message"] and finding["location"] == "job.json:7"


def test_rows_that_the_script_drops_are_a_warning():
    finding = next(finding for finding in check(files("t5", "gaps"))["findings"] if finding["split"] == "train")
    assert (finding["rule"], finding["severity"]) == ("data-file-misread", "warning")
    assert "the script drops 3 of 12 rows" in finding["message"]


def test_what_only_the_unchanged_script_refuses_is_a_note():
    report = check(labelled() | {"validation_file": None})
    assert (report["verdict"], only(report, "config-conflict")["severity"]) == ("pass", "note")


def test_an_ignored_refusal_leaves_the_job_unchecked():
    report = jobs.check(labelled(do_predict=True), "--ignore", "config-conflict")
    assert (report["verdict"], report["findings"]) == ("incomplete", [])


def test_the_generation_config_is_read_with_and_without_weights():
    config = files("llama-other-end", "text", block_size=16)
    for options in ([], ["--load-weights"]):
        finding = only(jobs.check(config, "--ignore", "layout,labels,update", *options), "save-would-fail")
        assert (finding["severity"], finding["evidence"]["part"]) == ("error", "generation config")


def test_the_disk_is_that_of_the_real_output_folder(tmp_path, monkeypatch):
    small = tmp_path / "small"
    small.mkdir()
    usage = shutil.disk_usage
    full = SimpleNamespace(total=2000, free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: full if path == small else usage(path))
    config, changed = files("llama", "text", block_size=16), small.stat().st_mtime_ns
    finding = only(check(config | {"output_dir": str(small / "run/one")}), "save-would-fail")
    assert finding["evidence"]["free_bytes"] == 1000 and str(small / "run/one") in finding["message"]
    assert (list(small.iterdir()), small.stat().st_mtime_ns) == ([], changed)
    blocked = only(check(config | {"output_dir": "text.json/run"}), "save-would-fail")
    assert (blocked["severity"], blocked["evidence"]["part"]) == ("note", "folder")
