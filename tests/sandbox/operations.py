"""Scripts that are composed of ordinary file operations, and the folders that they work on."""

import sqlite3
from contextlib import closing
from pathlib import Path

PYTHON = [
    "open({file}, 'w').write({text})",
    "open({file}, 'a').write({text})",
    "open({file}, 'x').write({text})",
    "open({file}, 'r+').write({text})",
    "io.FileIO({file}, 'w').write({text}.encode())",
    "Path({file}).read_bytes()[:40].hex()",
    "Path({file}).touch()",
    "os.truncate({file}, 2)",
    "os.chmod({file}, 0o600)",
    "os.utime({file}, (5, 5)) or os.stat({file}).st_mtime",
    "os.remove({any})",
    "os.rmdir({any})",
    "os.makedirs({folder}, exist_ok=True)",
    "os.mkdir({any})",
    "shutil.rmtree({folder})",
    "shutil.rmtree({folder}, ignore_errors=True) or os.makedirs({folder})",
    "os.rename({folder}, {other_folder})",
    "os.replace({file}, {other_file})",
    "bool(shutil.move({file}, {folder}))",
    "bool(shutil.copy2({file}, {other_file}))",
    "bool(shutil.copytree({folder}, {other_folder} + '-copy', symlinks=True))",
    "os.symlink(os.path.abspath({folder}), {folder} + '-link')",
    "os.symlink('log.txt', {file})",
    "sorted(os.listdir({folder}))",
    "sorted(map(os.path.basename, glob.glob({folder} + '/*/*')))",
    "[os.path.isdir({any}), os.path.islink({any}), os.path.realpath({any}).removeprefix(TOP)]",
    "atomically({file}, {text})",
    "logging.FileHandler({file}).emit(logging.makeLogRecord(dict(msg={text})))",
    "within({folder}, lambda: open('inner.txt', 'a').write({text}))",
    "in_a_fork(lambda: open({file}, 'a').write({text}))",
    "in_sqlite({database}, {text})",
    "torch.save(torch.ones(2), {tensors}) or torch.load({tensors}, mmap=True).tolist()",
    "safetensors.torch.save_file(dict(a=torch.ones(2)), {tensors}) or list(safetensors.torch.load_file({tensors}))",
    "pq.write_table(pa.table(dict(a=[{text}])), {tensors}) or pq.read_table({tensors}).to_pydict()",
    "numpy.arange(3).tofile({tensors}) or numpy.fromfile({tensors}, int).tolist()",
    "shell('cat', {file})",
]
CHILD_PYTHON = [
    "subprocess.call([sys.executable, '-c', 'import sys; open(sys.argv[1], \"a\").write(\"child\")', {file}])"
]
SHELL = [
    "shell('echo', {text}, '>', {file})",
    "shell('echo', {text}, '>>', {file})",
    "shell('rm -rf', {any})",
    "shell('rm -f', {folder} + '/*.txt')",
    "shell('mkdir -p', {folder} + '/a/b')",
    "shell('mv', {file}, {other_file})",
    "shell('mv', {folder}, {other_folder})",
    "shell('cp', {file}, {other_file})",
    "shell('chmod 700', {any})",
    "shell('touch', {file})",
    "shell('sed -i s/o/0/', {file})",
    "shell('find', {folder}, '-type f -name log.txt -delete')",
    "subprocess.call(['rm', '-r', {folder}], stderr=subprocess.DEVNULL)",
]
UNKNOWN_NATIVE = ["with_libc({file}, {text})"]

_HEAD = """\
import ctypes, glob, io, json, logging, os, shutil, sqlite3, subprocess, sys, tempfile, time
from pathlib import Path
import numpy, pyarrow as pa, pyarrow.parquet as pq, safetensors.torch, torch
TOP = os.path.dirname(os.getcwd())
def say(value):
    print("RESULT", json.dumps(value), file=sys.stderr, flush=True)
def do(operation):
    try:
        say(operation())
    except Exception as error:
        say(type(error).__name__)
def shell(*words):
    done = subprocess.run(" ".join(words), shell=True, capture_output=True)
    return [done.returncode == 0, done.stdout[:40].hex()]
def atomically(path, text):
    with tempfile.NamedTemporaryFile("w", dir=os.path.dirname(path) or ".", delete=False) as file:
        file.write(text)
    try:
        os.replace(file.name, path)
    except OSError:
        os.remove(file.name)
def within(folder, operation):
    os.chdir(folder)
    try:
        return operation()
    finally:
        os.chdir(TOP + "/project")
def in_a_fork(operation):
    if not (child := os.fork()):
        try:
            operation()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
def in_sqlite(path, text):
    with sqlite3.connect(path) as connection:
        connection.execute("create table if not exists runs (name)")
        connection.execute("insert into runs values (?)", [text])
        rows = connection.execute("select * from runs").fetchall()
    connection.close()
    return rows
def with_libc(path, text):
    libc = ctypes.CDLL(None)
    if (descriptor := libc.open(path.encode(), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)) >= 0:
        libc.write(descriptor, text.encode(), len(text))
        libc.close(descriptor)
    return descriptor >= 0
def everything():
    found = {}
    for top, folders, files in os.walk(TOP):
        for path in (Path(top, name) for name in (*folders, *files) if name != "train.py"):
            if path.is_symlink():
                found[str(path).removeprefix(TOP)] = os.readlink(path).removeprefix(TOP)
            else:
                content = path.is_file() and path.read_bytes()[:30].hex()
                found[str(path).removeprefix(TOP)] = [path.stat().st_mode, content]
    return sorted(found.items())
"""
FIRST_LINE = _HEAD.count("\n") + 1
_FOLDERS = ["project/out", "project/out/checkpoint-1", "project/new", "project/scratch/run", "disk/run", "disk/new"]


def fill(top):
    for name in ("project/out/log.txt", "project/out/checkpoint-1/log.txt", "project/notes.txt", "disk/run/log.txt"):
        Path(top, name).parent.mkdir(parents=True, exist_ok=True)
        Path(top, name).write_text(f"content of {name}")
    for name in ("project/out/model.bin", "disk/run/model.bin"):
        Path(top, name).write_text("trained weights")
    Path(top, "project/scratch").symlink_to(Path(top, "disk"))
    Path(top, "project/out/latest").symlink_to("checkpoint-1")
    Path(top, "project/out/best.txt").symlink_to("../../disk/run/log.txt")
    with closing(sqlite3.connect(Path(top, "project/out/runs.db"))) as connection, connection:
        connection.execute("create table runs (name)")
        connection.execute("insert into runs values ('earlier')")


def lines(random, operations):
    """Each prints its result."""

    def path(name):
        relative = name.removeprefix("project/") if name.startswith("project/") else f"../{name}"
        return random.choice([repr(relative), f"TOP + '/{name}'"])

    def file(*names):
        return f"{random.choice([*_FOLDERS, *_FOLDERS[:2], 'project', 'project/out/latest'])}/{random.choice(names)}"

    for number, operation in enumerate(operations):
        files = [file("log.txt", "log.txt", "best.txt", "notes.txt") for _ in range(2)]
        folders = random.sample(_FOLDERS, 2)
        names = {"file": files[0], "other_file": files[1], "folder": folders[0], "other_folder": folders[1]}
        names |= {"any": random.choice([files[0], folders[0], "project/out/latest"])}
        names |= {"database": file("runs.db"), "tensors": file("model.bin")}
        call = operation.format(text=repr(f"text{number}"), **{key: f"({path(name)})" for key, name in names.items()})
        yield f"do(lambda: {call})\n"


def script(body):
    return f"{_HEAD}{''.join(body)}do(everything)\n"


def results(printed):
    return [line for line in printed.splitlines() if line.startswith("RESULT")]
