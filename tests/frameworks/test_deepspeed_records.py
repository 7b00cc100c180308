"""The outputs that a run under ZeRO records for `verify`."""

import pytest

from tests.gpu import kit as gpu
from tests.gpu import record_ranks

pytestmark = [pytest.mark.frameworks, pytest.mark.gpu]
pytest.importorskip("deepspeed")


def test_a_run_under_zero_3(tmp_path, two_devices):
    record_ranks.assert_recorded(tmp_path, gpu.ZERO3)
