import json
import signal
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from tests import kit
from tests.distributed.launch import launch, launch_nodes
from trainguard.distributed.stalls import stall_seconds
from trainguard.engine.run_folder import runs_of

SCRIPT = "tests/distributed/two_ranks.py"


def run(folder, *arguments, ranks=2, **options):
    result = launch(SCRIPT, folder, *arguments, ranks=ranks, **options)
    assert "THE ENDING" in result.stdout, result.stdout
    earlier, ending = result.stdout.split("THE ENDING")
    seen = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(ranks)]
    return SimpleNamespace(code=result.returncode, earlier=earlier, ending=ending, seen=seen, folder=folder)


def errors(folder):
    report = kit.saved_report(folder)
    assert report["verdict"] == "fail"
    return [(finding["rule"], finding["ranks"]) for finding in report["findings"] if finding["severity"] == "error"]


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    return run(tmp_path_factory.mktemp("two"), "view", "loading", "healthy", "traffic", "stalls")


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    return run(tmp_path_factory.mktemp("four"), "nan gradient", "faults", ranks=4, torchrun=True)


@pytest.mark.parametrize("loading", ["sharded", "dispatched"])
@pytest.mark.parametrize(("fault", "rule"), [("id", "token-id-out-of-range"), ("none", "batch-build-failed")])
def test_both_ranks_stop_at_the_same_step(two, loading, fault, rule):
    for seen in two.seen:
        found, _, *rest = seen[f"{loading} {fault}"]
        assert [found, *rest] == [rule, [21], 3, 2, True]


def test_collectives_in_the_model_and_work_on_one_rank_are_left_alone(two):
    assert [seen["healthy"] for seen in two.seen] == [["pass", "pass"]] * 2


def test_a_fault_in_evaluation_stops_both(two):
    assert [seen["eval"] for seen in two.seen] == [[[1], [21]]] * 2


def test_a_fault_in_one_forward_pass_gives_one_diagnosis_and_a_failed_exit(two):
    assert two.code != 0
    assert two.ending.count("error[noncontiguous-view]") == 1, two.ending
    assert "step 3, rank 1" in two.ending
    assert "[rank0]" not in two.ending and "[rank1]" not in two.ending
    assert errors(two.folder) == [("noncontiguous-view", [1])]


def test_repeats_are_counted_without_an_exchange_at_every_step(two):
    short, long = two.seen[0]["traffic 4"], two.seen[0]["traffic 12"]
    assert short[0] == long[0] > 0
    assert (short[1:], long[1:]) == ([8, 8], [24, 24])


@pytest.mark.parametrize(("case", "rank"), [("forward", 1), ("loader", 0)])
def test_a_stalled_rank_is_named_with_its_stack_and_the_run_goes_on(two, case, rank):
    ((severity, ranks, _, (innermost,)),) = two.seen[0][case]
    assert (severity, ranks) == ("warning", [rank])
    assert "two_ranks.py" in innermost and innermost.endswith("in nap")
    assert two.earlier.count(" in nap") == 2  # Each case is printed once.


def test_a_rank_that_cannot_answer_is_named_too(two):
    assert two.seen[0]["frozen"] == [["warning", [1], 3, []]]


@pytest.mark.parametrize("case", ["all slow", "checkpoint"])
def test_what_is_merely_slow_is_no_stall(two, case):
    assert [seen[case] for seen in two.seen] == [[], []]


@pytest.mark.parametrize(("timeout", "seconds"), [(1800, 120), (60, 15)])
def test_the_stall_time_follows_the_backend_s_timeout(monkeypatch, timeout, seconds):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=timedelta(seconds=timeout))
    try:
        assert stall_seconds() == seconds
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("value", ["soon", "0", "nan", "inf"])
def test_a_bad_stall_time_is_refused(tmp_path, monkeypatch, value):
    monkeypatch.setenv("TRAINGUARD_STALL_SECONDS", value)
    with pytest.raises(ValueError, match="TRAINGUARD_STALL_SECONDS must be a number"):
        kit.train(kit.trainer(tmp_path))


@pytest.mark.parametrize(
    ("fault", "rule", "rows"),
    [
        ("id", "token-id-out-of-range", [45]),
        ("nan loss", "nonfinite-update", [44, 45, 46, 47]),
        ("nan gradient", "nonfinite-update", [44, 45, 46, 47]),
    ],
)
@pytest.mark.slow
def test_four_ranks_all_name_the_one_at_fault_and_keep_their_weights(four, fault, rule, rows):
    assert [seen[fault] for seen in four.seen] == [[rule, [3], rows, 3, 2, True]] * 4


@pytest.mark.slow
def test_a_run_that_only_warns_names_the_same_rank(four):
    assert [seen["warned"] for seen in four.seen] == [[[3], [44, 45, 46, 47]]] * 4


@pytest.mark.slow
def test_a_fault_common_to_all_ranks_is_one_finding(four):
    assert [seen["common"][1] for seen in four.seen] == [[0, 1, 2, 3]] * 4
    assert four.earlier.count("error[token-id-out-of-range]") == 2  # This and the fault on one rank.


@pytest.mark.slow
def test_a_nan_gradient_under_torchrun_is_printed_once(four):
    assert four.code != 0
    assert four.ending.count("error[nonfinite-update]") == 1, four.ending
    assert "step 3, rank 3, train rows 44 45 46 47" in four.ending
    assert "[rank" not in four.ending
    assert errors(four.folder) == [("nonfinite-update", [3])]


@pytest.mark.slow
def test_nodes_that_share_nothing_end_even_if_the_collective_never_fails(tmp_path):
    codes, outputs = launch_nodes(SCRIPT, tmp_path, "stranded")
    assert codes == [1, 1], outputs
    assert [output.count("error[noncontiguous-view]") for output in outputs] == [1, 0], outputs
    assert errors(tmp_path / "node0") == [("noncontiguous-view", [1])]
    assert runs_of(tmp_path / "node1") == []


@pytest.mark.slow
def test_a_killed_rank_leaves_the_other_with_the_backend_s_own_error(tmp_path):
    codes, outputs = launch_nodes(SCRIPT, tmp_path, "killed")
    assert codes == [1, -signal.SIGKILL], outputs
    assert "RuntimeError" in outputs[0] and "TrainGuardError" not in outputs[0]
    assert kit.saved_report(tmp_path / "node0")["verdict"] == "incomplete"
