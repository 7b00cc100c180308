"""Makes random changes to the files of a folder, and prints what it sees. With `view`, it does so in a private view.

python files.py FOLDER SEED [view]
"""

import os
import shutil
import sys
from pathlib import Path
from random import Random

NAMES = ["a", "b", "a/a", "a/b", "b/a", "a/a/a", "c", "c/a", "f", "a/f", "b/f", "a/a/f", "c/f", "a/../b/f"]


def everything():
    return [(path.as_posix(), path.is_file() and path.read_text()) for path in sorted(Path().rglob("*"))]


def append(path, text):
    with path.open("a") as file:
        return file.write(text)


OPERATIONS = [
    lambda one, other: one.write_text(other.name),
    lambda one, other: append(one, other.name),
    lambda one, other: one.touch(exist_ok=False),
    lambda one, other: one.unlink(),
    lambda one, other: one.rmdir(),
    lambda one, other: one.mkdir(parents=True),
    lambda one, other: bool(one.rename(other)),
    lambda one, other: bool(one.replace(other)),
    lambda one, other: bool(shutil.copy2(one, other)),
    lambda one, other: shutil.rmtree(one),
    lambda one, other: [one.exists(), os.path.isdir(one), one.resolve().relative_to(Path.cwd()).as_posix()],  # noqa: PTH112
    lambda one, other: os.path.relpath(os.path.abspath(one)),  # noqa: PTH100
]


def change(job):
    top, seed = job
    for folder in sorted(Path(top).iterdir()):
        os.chdir(folder)
        random = Random(f"{seed} {folder.name}")
        for _ in range(40):
            number = random.randrange(len(OPERATIONS))
            paths = [random.choice([Path(), Path.cwd()]) / random.choice(NAMES) for _ in range(2)]
            try:
                result = OPERATIONS[number](*paths)
            except OSError:
                result = "failed"
            print(folder.name, number, *map(os.path.relpath, paths), result)
        print(everything())


if __name__ == "__main__":
    job = os.path.realpath(sys.argv[1]), sys.argv[2]
    if "view" in sys.argv[3:]:
        import files

        from trainguard.sandbox import supervisor

        outcome = supervisor.run(files.change, job)
        assert (outcome.refusal, outcome.death) == (None, None), outcome
    else:
        change(job)
