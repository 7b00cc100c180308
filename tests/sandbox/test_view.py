"""The edges of the private view: caches, other programs, the second attempt, and what is asked of the real disk."""

import os
import shutil
import subprocess
import sys
import textwrap
from importlib import import_module
from pathlib import Path

import pytest

import trainguard.preflight.script  # noqa: F401 (the forks need not import it)
from tests.sandbox.systems import SYSTEMS, Check, require, state
from trainguard.sandbox import commands, effects, gate, supervisor, windows_commands
from trainguard.sandbox.caches import Caches
from trainguard.sandbox.session import Refusal, Session

KINDS = ["namespaces", "docker", "no kernel support"]
HEAD = "import os, shutil, subprocess, sys; from pathlib import Path\n"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project/out").mkdir(parents=True)
    (tmp_path / "project/out/log.txt").write_text("old")
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    for name in ("HF_HUB_OFFLINE", "HF_HUB_CACHE", "HF_DATASETS_CACHE"):
        monkeypatch.delenv(name, raising=False)


def reason(system, body):
    """Why the check of a script without a Trainer is incomplete. The project must stay as it was."""
    require(system)
    Path("train.py").write_text(HEAD + textwrap.dedent(body).lstrip())
    before = state(".")
    ended = Check(system, "train.py").wait()
    assert state(".") == before
    return ended.reason


def runs_to_its_end(system, body):
    assert "it ran to its end" in reason(system, body)


@pytest.mark.parametrize("system", KINDS)
def test_only_downloads_are_really_written(system, tmp_path):
    names = ["hub/models--a--b/blobs/1", "datasets/downloads/2", "datasets/json/cache-3.arrow", "token"]
    runs_to_its_end(
        system,
        f"""
        for name in {names}:
            (path := Path(os.environ["HF_HOME"], name)).parent.mkdir(parents=True, exist_ok=True)
            path.with_name("draft").write_text("new")
            path.with_name("draft").rename(path)
        """,
    )
    assert [name for name in names if (tmp_path / "hf" / name).exists()] == names[:2]


@pytest.mark.parametrize("system", KINDS)
@pytest.mark.parametrize(
    "call",
    [
        "shutil.rmtree(HOME)",
        "os.rename(HOME + '/hub/models--a--b', 'out/a')",
        "open(HOME + '/hub/models--a--b/blobs/1', 'w')",
    ],
)
def test_earlier_downloads_are_kept(system, tmp_path, call):
    (tmp_path / "hf/hub/models--a--b/blobs").mkdir(parents=True)
    (tmp_path / "hf/hub/models--a--b/blobs/1").write_text("weights")
    found = reason(system, f"HOME = os.environ['HF_HOME']\n{call}")
    assert found.startswith("train.py:3: ") and "in the download cache" in found
    assert (tmp_path / "hf/hub/models--a--b/blobs/1").read_text() == "weights"


@pytest.mark.parametrize("system", KINDS[:2])
def test_a_cache_that_shares_its_folder_with_other_files_is_private(system, tmp_path, monkeypatch):
    (tmp_path / "disk/run").mkdir(parents=True)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "disk"))
    runs_to_its_end(system, "shutil.rmtree('../disk/run')")
    assert (tmp_path / "disk/run").is_dir()


@pytest.mark.parametrize("system", KINDS)
def test_programs_that_only_read_see_the_real_repository(system):
    Path("train.py").touch()
    for command in ("init -q", "add out", "-c user.name=a -c user.email=a@example.com commit -qm first"):
        subprocess.run(["git", *command.split()], check=True)
    os.utime("out/log.txt", (5, 5))  # Now git wants to write its index.
    runs_to_its_end(
        system,
        """
        assert subprocess.getoutput("git status --porcelain 2>/dev/null | grep -v train.py") == ""
        assert "dirty" not in subprocess.check_output(["git", "describe", "--always", "--dirty"], text=True)
        assert subprocess.getoutput("find out -type f") == "out/log.txt"
        assert os.system("a-program-that-is-not-installed") == 127 << 8
        """,
    )


@pytest.mark.parametrize("system", KINDS[:2])
def test_a_shell_script_works_in_the_view(system):
    Path("prepare.sh").write_text("set -e; cd out; echo new >> log.txt; mkdir -p a/b; mv log.txt a/b; chmod 600 a/b/*")
    runs_to_its_end(system, "os.system('sh prepare.sh'); assert Path('out/a/b/log.txt').read_text() == 'oldnew\\n'")


@pytest.mark.parametrize("write", ["echo new > $F", "chmod 0 $F", "touch $F", "rm -f $F", "mv $F a"])
def test_a_refused_write_is_noticed_though_its_program_hides_the_failure(write):
    Path("prepare.sh").write_text(f"F={Path('out/log.txt').absolute()}; ({write}) 2>/dev/null; true")
    found = reason("docker", "os.system('sh prepare.sh')")
    assert found.startswith("train.py:2: the script was stopped, as it writes to ") and "out/log.txt" in found


@pytest.mark.parametrize("system", KINDS)
def test_children_share_the_view(system):
    runs_to_its_end(
        system,
        """
        import multiprocessing
        if __name__ == "__main__":
            os.environ["PYTHONPATH"] = "src"
            child = multiprocessing.get_context("spawn").Process(target=shutil.move, args=("out/log.txt", "moved"))
            child.start(), child.join()
            Path("out/made.py").write_text("import os; TEXT = open('moved').read(); os.mkdir(__name__)")
            subprocess.run([sys.executable, os.path.abspath("out/made.py")], check=True)
            sys.path.append(os.path.abspath("out"))
            import made
            assert made.TEXT == "old" and os.path.isdir("__main__") and os.listdir("out") == ["made.py"]
        """,
    )


def test_a_python_without_any_package_joins_the_view():
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "../bare"], check=True)
    write = "subprocess.run(['../bare/bin/python', '-c', 'open(\"out/log.txt\", \"a\").write(\"er\")'], check=True)"
    runs_to_its_end(SYSTEMS[-1], f"{write}\nassert Path('out/log.txt').read_text() == 'older'")


def test_a_python_that_the_shell_could_take_out_of_the_view_is_not_started():
    found = reason(SYSTEMS[-1], "os.system(f'unset PYTHONPATH; {sys.executable} -m zipfile -c out/log.txt train.py')")
    assert found.startswith("train.py:2: the script was stopped, as it runs `unset PYTHONPATH")


def test_a_program_removes_folders_that_it_sees_as_symlinks():
    Path("out/a/b").mkdir(parents=True)
    Path("out/empty").mkdir()
    Path("clear.sh").write_text("rmdir out/empty && rm -r out")
    runs_to_its_end("docker", "assert os.system('sh clear.sh') == 0 and not os.path.exists('out')")


def test_threads_that_write_to_one_folder_at_once_lose_nothing():
    for number in range(20):
        Path(f"out/{number}").mkdir()
        Path(f"out/{number}/old").touch()
    runs_to_its_end(
        SYSTEMS[-1],
        """
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda each: Path(f"out/{each // 8}/{each}").write_text("new"), range(160)))
        assert [len(os.listdir(f"out/{number}")) for number in range(20)] == [9] * 20
        """,
    )


def test_a_file_function_that_was_kept_from_before_writes_nothing(monkeypatch):
    monkeypatch.setattr(sys, "kept", [os.remove], raising=False)
    assert "cannot be redirected" in reason(SYSTEMS[-1], "sys.kept[0](os.path.abspath('out/log.txt'))")


def test_a_rename_that_the_overlay_would_have_to_copy_is_made_in_a_link_tree(monkeypatch):
    monkeypatch.setattr(gate, "_MAX_MOVED_BYTES", 2)
    script = "os.rename('out', 'old'); from trainguard.sandbox import inside; assert inside.session().has_link_tree"
    runs_to_its_end("namespaces", f"{script}\nassert os.listdir('old') == ['log.txt']")


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="only root can give a folder away")
def test_a_folder_of_another_group_can_be_written_from_a_user_namespace():
    os.chown("out", 0, 12345)
    runs_to_its_end("user namespace", "assert os.system('echo new > out/new') == 0 and len(os.listdir('out')) == 2")


@pytest.mark.parametrize("system", KINDS[:2])
def test_a_file_is_not_copied_where_that_would_fill_the_disk(system, monkeypatch):
    monkeypatch.setattr(effects, "_ALWAYS_COPIED_BYTES", 0)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(9, 5, 4))
    found = reason(system, "open('out/log.txt').close()\nopen('out/log.txt', 'r+')")
    assert found.startswith("train.py:3: ") and "no room for a private copy" in found


@pytest.mark.parametrize("system", KINDS)
def test_free_space_is_that_of_the_real_disk(system):
    if not Path("/dev/shm").is_dir() or shutil.disk_usage("/dev/shm").total == shutil.disk_usage(".").total:
        pytest.skip("needs a second file system")
    made = "folder = f'/dev/shm/trainguard-test-{os.getpid()}'; os.mkdir(folder)"
    runs_to_its_end(system, f"{made}\nassert shutil.disk_usage(folder).total == {shutil.disk_usage('/dev/shm').total}")
    assert not list(Path("/dev/shm").glob("trainguard-test-*"))


def test_a_worker_that_is_a_new_python(tmp_path, monkeypatch):
    """As on macOS."""
    job = "import sys\ndef run(result): result += [open('out/log.txt', 'w').write('new'), 'torch' in sys.modules]"
    (tmp_path / "small_job.py").write_text(job)
    monkeypatch.syspath_prepend(tmp_path)
    before = state(".")
    outcome = supervisor.run(import_module("small_job").run, [], inherits_memory=False)
    assert (outcome.result, outcome.death, state(".")) == ([3, False], None, before)


@pytest.mark.parametrize(
    ("line", "only_reads"),
    [
        ("ls -l out | wc -l; nvidia-smi -L 2>&1 >/dev/null", True),
        ("LC_ALL=C git -C src rev-parse HEAD", True),
        ("echo 'a > b' && cat < file", True),
        ("ls > list", False),
        ("ls 2>>list", False),
        ("echo $(rm a)", False),
        ("ls; rm a", False),
        ("ls\nrm a", False),
        ("ls & rm a", False),
        ("./ls", False),
        ("git checkout .", False),
        ("git diff --output=a", False),
        ("find . -delete", False),
        ("sort -o a a", False),
        ("echo 'open", False),
    ],
)
def test_which_commands_only_read(line, only_reads):
    programs = commands.programs_in(["/bin/sh", "-c", line])
    assert (programs is not None and all(map(commands.only_reads, programs))) is only_reads


@pytest.mark.parametrize(
    ("line", "only_reads"),
    [
        ("ver", True),
        ("dir out 2>nul | wc -l && NVIDIA-SMI.EXE -L >NUL 2>&1", True),
        (r'"C:\Program Files\Git\cmd\git.exe" rev-parse HEAD', True),
        ("dir > list", False),
        ("dir >null", False),
        ("dir & del a", False),
        ("del/q a", False),
        ("(rd out)", False),
        ("sort a /o a", False),
        ("git checkout .", False),
        (r"tools\where", False),
        ("%TOOL% a", False),
    ],
)
def test_which_commands_only_read_on_windows(line, only_reads):
    shell = r"C:\Windows\system32\cmd.exe"
    programs = windows_commands.programs_in(shell, f'{shell} /c "{line}"')
    assert (programs is not None and all(map(windows_commands.only_reads, programs))) is only_reads


def test_only_the_first_refusal_interrupts_the_worker(tmp_path, monkeypatch):
    (tmp_path / "shared").mkdir()
    session, sent = Session(str(tmp_path), Caches((), 0), has_link_tree=True, worker=os.getppid()), []
    monkeypatch.setattr(os, "kill", lambda *arguments: sent.append(arguments))
    for action in ("first", "second"):
        session.refuse(Refusal(action, None))
    assert (session.refusal().action, len(sent)) == ("first", 1)
