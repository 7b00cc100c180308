import shutil

import pytest

from tests.verification import runs


@pytest.fixture
def tmp_path(tmp_path):
    """`verify` looks for a record beside the folder, where another test's run may have left the same weights."""
    (alone := tmp_path / "alone").mkdir()
    return alone


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished") / "run"
    runs.trained(folder, report_dir=folder / "_trainguard")  # So that a copy of the folder has its record.
    return folder


@pytest.fixture
def saved(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")
