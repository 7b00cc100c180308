import gc
import logging
import os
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
