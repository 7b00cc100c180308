"""The count of a run on the CPU, against the bytes that its real tensors take."""

import pytest

from benchmarks import memory
from tests.memory import runs


@pytest.mark.parametrize("name", runs.CPU_RUNS)
def test_the_count_is_within_five_percent_of_the_measured_peak(tmp_path, name):
    built = runs.CPU_RUNS[name](tmp_path)
    assert runs.plan_of(built).memory.peak == pytest.approx(memory.measured_peak(built), rel=0.05)


def test_the_gpu_benchmark_has_twenty_recipes_that_can_be_compared():
    assert len(set(memory.RECIPES)) >= 20
    counted, measured = memory.compare(memory.Recipe("llama 1B", 2, 64, "dpo lora half checkpointing"), tiny=True)
    assert counted == pytest.approx(measured, rel=0.05)
