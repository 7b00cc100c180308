"""A bug or a failed allocation of trainguard's own costs no run, is blamed on nobody else, and allows no pass."""

import os
import signal

import datasets
import pytest
import torch
import transformers as hf
from torch.nn.utils import clip_grad

import trainguard
from tests import injection, kit
from tests.checks.results import runs as judged_runs
from tests.checks.rewards import runs
from trainguard.checks import FAMILIES
from trainguard.checks.layout.readers import leaks
from trainguard.checks.monitor import Monitor
from trainguard.checks.user_rules import UserRuleMonitor
from trainguard.runtime.monitor_set import _of_family

OBSERVERS = (
    *(f"checks/{family}/{part}" for family in FAMILIES for part in ("monitors", "readers")),
    "checks/user_rules.py",
    "probes",
    "preflight/scan",
)
# They only take the place of a call of the user's, so their exceptions are that call's. What they decide is tried.
STAND_INS = ("contained.<locals>.call", "<locals>.noting", "__torch_dispatch__", "<locals>.cached")
STAND_INS += ("SplitReader._build", "ClippingWatch._before_scaling")
# torch calls it for each layer, so no frame of trainguard is around it to catch a failure at its very start.
STAND_INS += ("_LayoutHook.__call__",)
HOOKS = [name for name in vars(Monitor) if not name.startswith("_")]
LIVE_HOOKS = set(HOOKS) - {"facts", "preflight"}


@pytest.fixture(autouse=True)
def _as_users_run_it(monkeypatch):
    monkeypatch.delenv("TRAINGUARD_RERAISE")
    # A bug in the code that removes these patches must not leave them to the next test.
    for module, name in ((clip_grad, "_clip_grads_with_norm_"), (torch.nn.utils, "clip_grads_with_norm_")):
        monkeypatch.setattr(module, name, getattr(module, name))


@trainguard.rule("test/quiet", on="start")
def quiet(context):
    return ()


def stock(folder):
    """It evaluates, saves, and reads Arrow data."""
    train, held_out = (datasets.Dataset.from_list(kit.rows(n, 9, seed=n)) for n in (12, 4))
    args = {"eval_strategy": "steps", "eval_steps": 3, "save_strategy": "steps", "save_steps": 3, "max_steps": 3}
    net = kit.model(num_hidden_layers=1)
    return kit.trainer(folder, net, train, eval_dataset=held_out, processing_class=kit.tokenizer(), args=args)


class OwnLoss(hf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)


def adapted(folder):
    """LoRA under a loss of the user's, with accumulation, on packed rows, for long enough to judge its updates."""
    peft = pytest.importorskip("peft")
    net = peft.get_peft_model(kit.model(num_hidden_layers=1, use_cache=False), peft.LoraConfig(task_type="CAUSAL_LM"))
    args = {"max_steps": 17, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 2}
    collator = hf.DataCollatorWithFlattening()
    return kit.trainer(folder, net, collator=collator, cls=OwnLoss, processing_class=kit.tokenizer(), args=args)


def classifying(folder):
    """Its predictions are counted, and a metric chooses the best checkpoint."""
    args = {"max_steps": 9, "eval_steps": 9, "save_strategy": "steps", "save_steps": 9, "metric_for_best_model": "loss"}
    return judged_runs.trainer(folder, args=args)


def reinforced(folder):
    return runs.grpo(folder, max_steps=2)


def preferring(folder):
    return runs.dpo(folder, max_steps=4)


def weightless(folder):
    from trainguard.compat.transformers_ import weightless

    net = weightless.model(hf.AutoModelForCausalLM, kit.model(num_hidden_layers=10).config)
    rows = datasets.Dataset.from_list(kit.rows(2100))
    args = {"per_device_train_batch_size": 512}
    return kit.trainer(folder, net, rows, cls=weightless.for_checking(hf.Trainer), args=args)


def harm_of_bugs(folder, build, mode, choose):
    """For each chosen function that the job calls: what went wrong when it raised."""

    def job():
        built = build(folder / "run")
        if mode == "check":
            return trainguard.check(built, rules=[quiet]), None
        return kit.train(built, rules=[quiet]), kit.outcome(built)

    expected = None
    if mode == "live":
        (plain := build(folder / "run")).train()
        expected = kit.outcome(plain)
    assert job()[0].verdict == "pass"
    names = choose(injection.functions_called(job, OBSERVERS, folder / "calls"))
    assert names
    harm = {}
    for name in names:
        try:
            with injection.failing(name):
                report, outcome = job()
        except Exception as error:
            harm[name] = f"raised {error!r}"
            continue
        if outcome != expected:
            harm[name] = "changed the run"
        elif report.verdict != "incomplete" or kit.loud(report):
            harm[name] = f"{report.verdict} with {kit.loud(report)}"
        elif not any("trainguard itself failed" in entry.reason for entry in report.skipped):
            harm[name] = f"not owned up to: {report.skipped}"
    return harm


def one_of_each(names):
    """A hook of each monitor, and the function by which each probe or scan is begun."""
    hooks = {name.rpartition(".")[0]: name for name in names if "Monitor." in name and name.split(".")[-1] in HOOKS}
    begin = ("probe_axes", "probe_leaks", "trace_in_dry_run", "scan_arrow", "find_overlap", "PassCheck.conclude")
    return [*hooks.values(), *(name for name in names if name.partition(":")[2] in begin)]


@pytest.mark.parametrize("mode", ["live", "check"])
def test_a_bug_in_some_monitors_probes_and_scans(tmp_path, mode):
    assert harm_of_bugs(tmp_path, stock, mode, lambda names: one_of_each(names)[::5]) == {}


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["live", "check"])
def test_a_bug_in_every_function_of_them(tmp_path, mode):
    tried, harm = set(), {}

    def new(names):
        fresh = [name for name in names if name not in tried and not name.endswith(STAND_INS)]
        tried.update(fresh)
        return fresh

    for build in (stock, adapted, classifying, reinforced, preferring, *([weightless] if mode == "check" else [])):
        harm |= harm_of_bugs(tmp_path, build, mode, new)
    print(f"{mode}: {len(tried)} functions", *(f"{name}: {what}" for name, what in harm.items()), sep="\n")
    assert harm == {}
    kinds = [UserRuleMonitor, *(kind for family in FAMILIES for kind in _of_family(family))]
    kinds = [kind for kind in kinds if mode == "live" or not kind.live_only]
    monitors = {kind.__name__ for kind in kinds if mode == "check" or vars(kind).keys() & LIVE_HOOKS}
    untried = monitors - {name.partition(":")[2].partition(".")[0] for name in tried}
    assert untried == set()


def too_much(*args):
    torch.empty(1 << 50)


def killed(*args):
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("run", [trainguard.check, kit.train])
@pytest.mark.parametrize("failure", [too_much, killed])
def test_a_dry_run_without_memory(tmp_path, monkeypatch, run, failure):
    monkeypatch.setattr(leaks, "Dependence", failure)
    report = run(kit.trainer(tmp_path))
    assert (report.verdict, report.findings) == ("incomplete", [])
    assert "cross-row-leak" not in report.checked
    assert "memory" in next(entry.reason for entry in report.skipped if entry.rule == "cross-row-leak")


def test_a_model_that_refuses_large_batches_as_a_gpu_would_is_no_failure_of_trainguards(tmp_path):
    def small_device(module, args, kwargs):
        if len(kwargs["input_ids"]) > 4:  # The reshape probe has more rows.
            raise torch.OutOfMemoryError("CUDA out of memory")

    net = kit.model()
    net.register_forward_pre_hook(small_device, with_kwargs=True)
    report = kit.train(kit.trainer(tmp_path, net))
    assert report.verdict == "pass"
    assert "reshape-mixes-axes" in {entry.rule for entry in report.skipped}


def test_memory_that_the_model_cannot_get_in_a_check_is_not_its_fault(tmp_path):
    net = kit.model()
    net.register_forward_pre_hook(too_much)
    report = trainguard.check(kit.trainer(tmp_path, net))
    assert (report.verdict, report.findings) == ("incomplete", [])
