import gc
import logging
import os
from pathlib import Path
from unittest import mock

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["TRAINGUARD_RERAISE"] = "1"

import pytest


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
        yield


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
    """Checks a config as where there is no `fork`. A worker would pay for the libraries' first use in every test."""
    from trainguard.cli import check, show

    original = check.check_in_private_view

    def run(*arguments):
        with mock.patch("trainguard.sandbox.supervisor.is_supported", lambda: arguments[-1] is None):
            original(*arguments)

    for command in (check, show):
        monkeypatch.setattr(command, "check_in_private_view", run)


@pytest.fixture
def deterministic(monkeypatch):
    """On a GPU, two runs end with the same weights only if the kernels are told to."""
    import torch

    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(torch.cuda.is_available(), warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
