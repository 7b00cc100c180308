import gc
import inspect
import json
import logging
import os
import re
from pathlib import Path
from unittest import mock

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["TRAINGUARD_RERAISE"] = "1"

import pytest

from tests import emulated_cuda

# Dry runs take most of the time of a tiny run, so tests about other things ignore the rules that need them.
PROBES, RECORD, SAVE, MEMORY = "layout", "saved", "save-would-fail", "memory-would-not-fit"
IGNORED = {
    "checks/(batch|data|labels|rewards|update)/": [PROBES, RECORD, SAVE, MEMORY],
    "alerts/|frameworks/test_trackers": [PROBES, RECORD, SAVE, MEMORY],
    "checks/layout/": [RECORD, SAVE, MEMORY],
    "checks/run/|preflight/test_(agreement|loop_script|paired_dialects|resume|sampler|scan)": [PROBES, MEMORY],
    "diff/|verification/": [PROBES, SAVE],
    "compat/test_moved_hooks|preflight/test_(opening|post_training|script|trl_recipes)|test_verdict": [MEMORY],
}


def ignored_by(node):
    path = node.path.relative_to(Path(__file__).parent).as_posix()
    return next((rules for pattern, rules in IGNORED.items() if re.match(pattern, path)), [])


@pytest.fixture(autouse=True, scope="module")
def _frozen_objects():
    """Each `train()` collects garbage, which would otherwise walk all the imported libraries every time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def _own_working_directory(tmp_path_factory):
    """A guarded run writes into the working directory or the state folder. The links keep relative paths valid."""
    folder = tmp_path_factory.mktemp("work")
    for name in ("benchmarks", "callbacks", "configs", "examples", "sweeps", "tests"):
        (folder / name).symlink_to(Path(__file__).parents[1] / name)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.delenv("TRAINGUARD_REPORT_DIR", raising=False)
        patch.delenv("TRAINGUARD_WEBHOOK", raising=False)
        yield


@pytest.fixture(autouse=True, scope="module")
def _fewer_dry_runs(request, tmp_path_factory):
    """The project's settings lie above every temporary folder."""
    settings = tmp_path_factory.getbasetemp() / "pyproject.toml"
    if (ignored := ignored_by(request.node)) and not request.config.getoption("all_rules"):
        settings.write_text(f"[tool.trainguard]\nignore = {json.dumps(ignored)}\n")
    yield
    settings.unlink(missing_ok=True)


@pytest.fixture(autouse=True)
def _own_environment():
    """On transformers 4.57, `TrainingArguments` leaves its precision and compiler in the environment."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(autouse=True)
def _own_logging():
    """The benchmarks switch logging off."""
    yield
    logging.disable(logging.NOTSET)


@pytest.fixture
def configs_in_this_process(monkeypatch):
    """Checks a config without a worker, which would pay for the libraries' first use in every test."""
    from trainguard.cli import request, show
    from trainguard.engine.reporter import Reporter
    from trainguard.preflight.quiet import checking

    original = request.check_in_private_view

    def run(job, settings, report, failure, config):
        if config is None:
            return original(job, settings, report, failure, config)
        with checking(failure):
            return job(Reporter(settings, report))

    for command in (request, show):
        monkeypatch.setattr(command, "check_in_private_view", run)


@pytest.fixture
def deterministic(monkeypatch):
    """On a GPU, two runs end with the same weights only if the kernels are told to."""
    import torch

    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(torch.cuda.is_available(), warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def too_large_to_copy(monkeypatch):
    """No real language model is small enough to be copied from its GPU for a dry run."""
    monkeypatch.setattr("trainguard.probes.model_dry_run.COPIED_BYTES", 0)


@pytest.fixture
def two_devices():
    import torch

    if not emulated_cuda.is_installed():
        yield pytest.skip("needs two GPUs") if torch.cuda.device_count() < 2 else None
        return
    emulated_cuda.state().devices = 2
    yield
    emulated_cuda.state().devices = 1


@pytest.fixture(autouse=True)
def _usable_device():
    """A bad index ends a device's context. The emulated one is revived, so that only the test at fault fails."""
    yield
    if emulated_cuda.is_installed() and emulated_cuda.state().asserted:
        emulated_cuda.state().asserted = False
        pytest.fail("a bad index has reached a kernel")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the tests marked gpu, on a real or an emulated device")
    parser.addoption("--all-rules", action="store_true", help="ignore no rule in the tests marked dry_runs_off")


def pytest_configure(config):
    """A process has a CUDA device or has none, so the two kinds of test run apart."""
    if not config.getoption("gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif emulated_cuda.obstacle() is None:
        emulated_cuda.install()


def pytest_itemcollected(item):
    if item.path.name.startswith("test_facts"):
        item.add_marker("quick")
    elif ignored_by(item):
        item.add_marker("dry_runs_off")
    if item.get_closest_marker("gpu") and "free_memory(" in inspect.getsource(item.function):
        item.add_marker("fills_gpu")


def pytest_collection_modifyitems(config, items):
    is_wanted = {item: bool(item.get_closest_marker("gpu")) == config.getoption("gpu") for item in items}
    config.hook.pytest_deselected(items=[item for item in items if not is_wanted[item]])
    items[:] = filter(is_wanted.get, items)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := emulated_cuda.obstacle()):
        pytest.skip(reason)
