import pytest


@pytest.fixture(scope="session")
def jobs_folder(tmp_path_factory):
    from tests.preflight import jobs

    folder = tmp_path_factory.mktemp("jobs")
    jobs.fill(folder)
    return folder


@pytest.fixture
def in_jobs_folder(jobs_folder, monkeypatch, configs_in_this_process):
    """Works offline in the folder that `jobs.fill` made, which holds the datasets' cache too."""
    monkeypatch.chdir(jobs_folder)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", jobs_folder / "cache")
