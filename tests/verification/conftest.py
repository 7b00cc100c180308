import shutil

import pytest

from tests.verification import runs


@pytest.fixture(autouse=True)
def tmp_path(tmp_path, monkeypatch):
    """`verify` knows a run by its weights, and another test's run may have had the same ones."""
    (alone := tmp_path / "alone").mkdir()
    monkeypatch.chdir(alone)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    return alone


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished") / "run"
    runs.trained(folder, report_dir=folder / "_trainguard")  # So that a copy of the folder has its record.
    return folder


@pytest.fixture
def saved(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")
