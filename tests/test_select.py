"""The `select` setting, in each place where a user can give it. `preflight/test_script.py` has a script's guard."""

import json
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import trainguard
from tests import kit
from trainguard import cli
from trainguard.core.catalogue import families
from trainguard.core.settings import resolve
from trainguard.runtime.autopatch import AutoGuard

ROOT = Path(__file__).parents[1]
ASSETS = ROOT / "examples/assets"
CONFIG = f"model_name_or_path: {ASSETS / 'tiny-causal'}\ntrain_file: {ASSETS / 'lighthouse.txt'}\nblock_size: 32\n"
RANGE, KEY = "token-id-out-of-range", "unknown-config-key"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch, configs_in_this_process):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def command(capfd):
    def command(name, *arguments):
        status = cli.run([name, "--format", "json", *arguments])
        return status, json.loads(capfd.readouterr().out)

    return command


def store(text):
    Path("pyproject.toml").write_text(f"[tool.trainguard]\n{text}")


def reason(report, rule):
    return next(entry.reason for entry in report.not_applicable if entry.rule == rule)


@kit.both_ways
def test_only_the_selected_rules_run(tmp_path, mode):
    def report(**settings):
        return kit.judged(kit.trainer(tmp_path, args={"adam_epsilon": 1e8}), mode, **settings)

    assert kit.loud(report(select="config")) == ["config-value-implausible"]
    others_off = report(select=[RANGE])
    assert (others_off.verdict, others_off.findings, others_off.checked) == ("pass", [], [RANGE])
    assert reason(others_off, "config-value-implausible") == "it is not selected"
    both = report(select=["config", RANGE], ignore=["config-value-implausible"])
    assert (both.verdict, both.findings) == ("pass", [])
    assert reason(both, "config-value-implausible") == "it is ignored"


@kit.both_ways
@pytest.mark.slow
@pytest.mark.parametrize("family", sorted(families()))
def test_a_family_alone_passes_exactly_if_one_of_its_rules_ran(tmp_path, mode, family):
    report = kit.judged(kit.trainer(tmp_path, eval_dataset=kit.rows(4, seed=1)), mode, select=[family])
    if report.checked:
        assert report.verdict == "pass", report
    else:
        (why,) = report.incomplete_reasons
        assert why.startswith("no selected rule could run")


@pytest.mark.parametrize(
    ("mode", "rule"),
    [("check", "loss-diverged"), ("check", "saved-model-differs"), ("live", KEY), ("live", "reward-constant")],
)
def test_a_selected_rule_that_cannot_run_is_no_pass(tmp_path, mode, rule):
    (why,) = kit.judged(kit.trainer(tmp_path), mode, select=[rule]).incomplete_reasons
    assert why.startswith(f"no selected rule could run ({rule}: ")


def test_reading_part_of_the_data_still_counts_as_running(tmp_path):
    assert trainguard.check(kit.trainer(tmp_path), max_rows=4, select=[RANGE]).verdict == "pass"


def test_an_argument_replaces_the_selection_in_pyproject(tmp_path):
    built = kit.trainer(tmp_path, data=kit.bad_rows())
    store("select = ['config']")
    assert trainguard.check(built).verdict == "pass"
    assert kit.loud(trainguard.check(built, select=[RANGE])) == [RANGE]


def test_pyproject_may_select_a_custom_rule_that_this_program_lacks(tmp_path):
    store("select = ['team/absent']")
    assert kit.train(kit.trainer(tmp_path)).verdict == "incomplete"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"select": []}, "select is empty"),
        ({"select": 3}, "select must be a list"),
        ({"select": ["labls"]}, "'labels'"),
        ({"select": [RANGE], "ignore": ["batch"]}, f"every selected rule is also ignored.*{RANGE}"),
    ],
)
def test_bad_values(settings, message):
    with pytest.raises(ValueError, match=message):
        trainguard.TrainGuardCallback(**settings)
    store("\n".join(f"{key} = {value}" for key, value in settings.items()))
    with pytest.raises(ValueError, match=message):
        resolve()


@pytest.mark.parametrize("name", ["check", "run", "verify"])
@pytest.mark.parametrize(
    ("options", "message"),
    [(["labls"], "'labels'"), ([""], "select is empty"), ([RANGE, "--ignore", "batch"], "also ignored")],
)
def test_bad_values_on_the_command_line(capfd, name, options, message):
    assert cli.run([name, "--select", *options, "absent.py"]) == 2
    assert message in capfd.readouterr().err


def test_only_a_close_rule_is_suggested_and_severity_takes_no_family():
    with pytest.raises(ValueError, match="unknown rule 'team/absent'; `trainguard rules`"):
        resolve(ignore=["team/absent"])
    with pytest.raises(ValueError, match="'batch' is a rule family, but severity takes only rule ids"):
        resolve(severity={"batch": "note"})


def test_the_summary_says_that_select_is_set(capfd):
    Path("c.yaml").write_text(CONFIG)
    assert cli.run(["check", "--select", RANGE, "c.yaml"]) == 0
    out = capfd.readouterr().out
    assert out.endswith("; select is set: 1 rule checked\n") and "memory:" not in out
    assert cli.run(["check", "--ignore", "team/absent", "c.yaml"]) == 0
    out = capfd.readouterr().out
    assert "select is set" not in out and "`trainguard check --gpu-memory GIB ...` shows if it fits" in out


def test_the_run_command_says_once_that_its_flags_miss_a_scripts_guard(caplog):
    assert callable(cli.run(["run", "--ignore", "team/absent", __file__]))
    with closing(AutoGuard(select=[RANGE], ignore=["team/absent"], on_error=None)):
        kit.trainer("plain").train()
        assert kit.saved_report("plain")["checked"] == [RANGE] and "does not apply" not in caplog.text
        for _ in range(2):
            trainguard.TrainGuardCallback()
    assert caplog.text.count("does not apply --select, --ignore to the TrainGuardCallback") == 1


def test_the_check_command(command):
    Path("c.yaml").write_text(CONFIG + "lerning_rate: 1")
    assert command("check", "--select", KEY, "c.yaml")[0] == 1
    status, report = command("check", "--select", f"{RANGE},config", "--ignore", KEY, "c.yaml")
    assert (status, report["findings"]) == (0, []) and RANGE in report["checked"]
    assert command("check", "--select", "loss-diverged", "c.yaml")[0] == 2


def test_too_many_unknown_keys_do_not_matter_to_another_rule(command):
    Path("c.yaml").write_text(CONFIG + "".join(f"k{index}: 1\n" for index in range(201)))
    assert command("check", "--select", RANGE, "c.yaml")[0] == 0


def test_show_does_not_depend_on_the_selection(capfd):
    Path("c.yaml").write_text(CONFIG)
    store("select = ['run']")
    assert cli.run(["show", "c.yaml"]) == 0
    assert "train row" in capfd.readouterr().out


def test_the_verify_command(command):
    kit.model().save_pretrained("model")
    status, report = command("verify", "--select", "saved-model-differs", "model")
    assert (status, report["checked"]) == (0, ["saved-model-differs"])
    assert command("verify", "--select", RANGE, "model")[0] == 2


@pytest.mark.slow
def test_the_run_command_leaves_a_scripts_guard_as_it_is():
    Path("job.py").write_text(
        f"import sys; sys.path.append({str(ROOT)!r})\n"
        "from tests import kit\n"
        "kit.trainer('plain').train()\n"
        "kit.train(kit.trainer('guarded'), select=['config-value-implausible'])\n"
    )
    subprocess.run([sys.executable, "-m", "trainguard", "run", "--select", RANGE, "job.py"], check=True, timeout=300)
    for output, rule in (("plain", RANGE), ("guarded", "config-value-implausible")):
        report = kit.saved_report(output)
        assert (report["verdict"], report["checked"]) == ("pass", [rule])
