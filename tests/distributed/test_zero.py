"""DeepSpeed on its CPU accelerator. It compiles an extension when it first runs."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

pytest.importorskip("transformers", minversion="5.27")

from tests.distributed.launch import ENVIRONMENT, ROOT
from tests.distributed.strategy_ranks import BAD_ROW, PARAMETER
from tests.distributed.test_strategies import ROWS_OF_RANK_1, assert_healthy, diagnosis, recorded

pytestmark = pytest.mark.skipif(find_spec("deepspeed") is None, reason="DeepSpeed is not installed")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(ENVIRONMENT, "PYTHONPATH", f"{ROOT}{os.pathsep}{Path(find_spec('deepspeed').origin).parents[1]}")
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)  # For ninja.
        return recorded("tests/distributed/zero_ranks.py", tmp_path_factory.mktemp("zero"))


@pytest.mark.parametrize("stage", ["zero2 bf16", "zero2", "zero3"])
def test_a_healthy_run_is_unchanged_and_a_bad_id_is_named(ranks, stage):
    assert_healthy(ranks, stage)
    assert diagnosis(ranks, f"{stage} id")[:4] == ("token-id-out-of-range", 3, [1], [BAD_ROW])


def test_a_nan_that_deepspeed_would_apply_is_stopped_before_its_update(ranks):
    assert not any(results["zero2 bf16 harm"] for results in ranks)
    assert diagnosis(ranks, "zero2 bf16 loss")[:4] == ("nonfinite-update", 3, [1], ROWS_OF_RANK_1)
    assert diagnosis(ranks, "zero2 bf16 gradient")[::4] == ("nonfinite-update", PARAMETER)


@pytest.mark.parametrize("stage", ["zero2", "zero3"])
def test_a_step_that_deepspeed_skips_by_itself_raises_no_alarm(ranks, stage):
    for results in ranks:
        assert results[f"{stage} harm"] is True
        assert results[f"{stage} gradient"] == results[f"{stage} loss"] == {"findings": []}
