"""Whatever a script does to files, it sees what it would in a real run, and the real files never change."""

import os
import runpy
import signal
import sys
import tempfile
import time
from pathlib import Path
from random import Random

import psutil
import pytest

import trainguard.preflight.script  # noqa: F401 (the forks need not import it)
from tests.sandbox import operations
from tests.sandbox.operations import CHILD_PYTHON, PYTHON, SHELL, UNKNOWN_NATIVE
from tests.sandbox.systems import STARTING_PROGRAMS, SYSTEMS, WINDOWS, WITH_OVERLAY, Check, require, state

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 20))]
WAITS = "say('waiting'); time.sleep(600)\n"


@pytest.fixture(params=[pytest.param(each, marks=[pytest.mark.slow] * (each in SYSTEMS[1::2])) for each in SYSTEMS])
def system(request, tmp_path, monkeypatch):
    require(request.param)
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    return request.param


def prepare(top, body):
    operations.fill(top)
    (top / "project/train.py").write_text(operations.script(body))
    return top / "project"


def compose(system, seed, count=40):
    """Of all that the system can redirect."""
    random = Random(f"{system} {seed}")
    known = PYTHON + SHELL * (system in STARTING_PROGRAMS) + UNKNOWN_NATIVE * 3 * (system in WITH_OVERLAY)
    chosen = [*random.choices(known, k=count), *CHILD_PYTHON]
    random.shuffle(chosen)
    return list(operations.lines(random, chosen))


class RealRun:
    def __init__(self, folder):
        self._printed = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self._pid = os.fork()
        if not self._pid:
            try:
                os.chdir(folder)
                sys.stderr = self._printed
                runpy.run_path("train.py")
            finally:
                os._exit(0)

    def results(self):
        os.waitpid(self._pid, 0)
        with self._printed:
            self._printed.seek(0)
            return operations.results(self._printed.read())


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def assert_same_results(body, printed, expected):
    for line, seen, real in zip([*body, "all files at the end"], operations.results(printed), expected, strict=False):
        assert seen == real, line
    assert len(operations.results(printed)) == len(expected) == len(body) + 1, printed[-1500:]


def assert_is_private(system, body, tmp_path):
    folder = prepare(tmp_path / "checked", body)
    before = state(folder.parent)
    ended = Check(system, "train.py", cwd=folder).wait()
    assert state(folder.parent) == before
    assert "it ran to its end" in ended.reason
    assert_same_results(body, ended.printed, RealRun(prepare(tmp_path / "real", body)).results())
    assert not list((tmp_path / "tmp").glob("trainguard-*"))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_script_sees_its_own_changes_and_nobody_else_does(system, seed, tmp_path):
    assert_is_private(system, compose(system, seed), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("system", [WINDOWS], indirect=True)
@pytest.mark.parametrize("seed", range(3))
def test_the_same_holds_in_a_copy_tree(system, seed, tmp_path):
    assert_is_private(system, compose(system, seed, 150), tmp_path)


@pytest.mark.parametrize("seed", SEEDS[:6])
def test_what_cannot_be_redirected_ends_the_check_at_its_line(system, seed, tmp_path):
    if system in WITH_OVERLAY:
        pytest.skip("an overlay redirects all of these")
    random = Random(seed)
    last = "do(lambda: with_libc(TOP + '/disk/run/model.bin', 'new'))\n"
    if system == SYSTEMS[-1] or (system not in STARTING_PROGRAMS and seed % 2):  # There, native code is the limit.
        (last,) = operations.lines(random, [random.choice(SHELL)])
    body = [line for line in compose(system, seed, 5) if "disk" not in line and "scratch" not in line]
    folder = prepare(tmp_path / "checked", [*body, last])
    before = state(folder.parent)
    ended = Check(system, "train.py", cwd=folder).wait()
    assert state(folder.parent) == before
    assert (ended.status, ended.report["verdict"]) == (2, "incomplete")
    place, _, reason = ended.reason.partition(": ")
    line = (folder / "train.py").read_text().splitlines()[int(place.removeprefix("train.py:")) - 1]
    assert reason.startswith("the script was stopped") and ("libc.open" in line or "subprocess." in line)
    assert len(operations.results(ended.printed)) == len(body)


@pytest.mark.parametrize("seed", SEEDS[:6])
def test_a_check_that_is_killed_leaves_nothing(system, seed, tmp_path):
    random, body = Random(seed), compose(system, seed, 12)
    folder = prepare(tmp_path / "checked", [*body, WAITS])
    before = state(folder.parent)
    check, done = Check(system, "train.py", cwd=folder), random.randint(1, len(body) + 1)
    until(lambda: len(operations.results(check.printed)) >= done)
    assert state(folder.parent) == before
    started = psutil.Process(check.pid).children(recursive=True)
    number = (signal.SIGKILL, signal.SIGHUP)[seed % 2]
    random.choice((os.kill, os.killpg))(check.pid, number)
    assert check.wait().status == -number
    until(lambda: not list((tmp_path / "tmp").glob("trainguard-*")))
    until(lambda: not any(map(is_alive, started)))
    assert state(folder.parent) == before


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("seed", SEEDS[:3])
def test_two_checks_beside_a_real_run_leave_just_what_the_run_wrote(system, seed, tmp_path):
    real = compose("docker", 100 + seed)
    folder = prepare(tmp_path / "shared", real)
    for name in ("first", "second"):
        (tmp_path / f"{name}.py").write_text(operations.script(compose(system, f"{name} {seed}")))
    checks = [Check(system, str(tmp_path / f"{name}.py"), cwd=folder) for name in ("first", "second")]
    until(lambda: all(operations.results(check.printed) for check in checks))
    beside = RealRun(folder).results()
    assert [check.wait().status for check in checks] == [2, 2]
    alone = RealRun(prepare(tmp_path / "alone", real)).results()
    assert beside == alone
    Path(folder, "train.py").write_text(operations.script([]))
    assert RealRun(folder).results() == alone[-1:]
