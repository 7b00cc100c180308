import json

import pytest
import torch

from tests.distributed.launch import launch

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    result = launch("tests/distributed/layout_ranks.py", folder)
    assert result.returncode == 0, result.stdout
    return result.stdout, [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]


def test_the_watch_objects_exactly_where_gloo_goes_wrong(run):
    cases = run[1][0]["gloo"]
    if torch.__version__ < "2.7":  # Its gather misreads strides too, which docs/limits.md admits.
        cases = {case: seen for case, seen in cases.items() if not case.startswith("gather 2")}
    assert {case: seen for case, seen in cases.items() if seen[0] != seen[1]} == {}
    assert {wrong for wrong, _ in cases.values()} == {True, False}


@pytest.mark.parametrize(
    ("case", "rule", "text"),
    [
        (
            "by name",
            "noncontiguous-collective",
            "all_reduce gets a non-contiguous tensor: it has gaps in memory, so gloo would silently use the wrong "
            "elements (shape (3,), strides (4,))",
        ),
        ("refused", "noncontiguous-collective", "gloo refuses"),
        ("order", "noncontiguous-collective", "rank 1 orders the dimensions differently"),
        ("metadata", "declared-shape-mismatch", "global shape (8, 4)"),
    ],
)
def test_both_ranks_stop_with_the_diagnosis(run, case, rule, text):
    for seen in run[1]:
        (finding,) = seen[case]
        assert finding.startswith(rule) and text in finding and "layout_ranks.py:" in finding


def test_heads_are_faulted_only_where_the_sharded_model_fails(run):
    for seen in run[1]:
        assert (seen["planned 1"], seen["planned 2"]) == ([4, 2, 1, 2], [4, 2, 2, 2])
        assert seen["cut"] == [False, ["heads-not-divisible"]]
        assert seen["whole"] == seen["gathered"] == [True, []]


def test_the_example(run):
    assert "Without the guard: [[2.0, 1.0], [3.0, 0.5]], where [[2.0, 0.5], [6.0, 0.5]] is right" in run[0]
    assert "examples/strided_collective.py:" in run[0] and "stopped before gloo got the tensor" in run[0]
