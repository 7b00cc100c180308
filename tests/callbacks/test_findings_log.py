import json

import pytest

from callbacks.findings_log import FindingsLog
from tests import kit
from trainguard import TrainGuardError


def test_the_finding_that_stops_the_run_is_logged(tmp_path):
    data = kit.rows()
    data[3]["input_ids"][0] = 999
    with pytest.raises(TrainGuardError):
        kit.trainer(tmp_path, data=data, callbacks=[FindingsLog(tmp_path / "log.jsonl")]).train()
    assert json.loads((tmp_path / "log.jsonl").read_text())["rows"] == [3]
