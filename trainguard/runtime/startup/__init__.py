"""A folder for `PYTHONPATH`, through which every Python that a program starts runs trainguard's code first."""

import os
from collections.abc import MutableMapping
from pathlib import Path

FOLDER = str(Path(__file__).parent)


def put_on_path(environment: MutableMapping[str, str]) -> None:
    given = environment.get("PYTHONPATH")
    others = [entry for entry in given.split(os.pathsep) if entry != FOLDER] if given else []
    environment["PYTHONPATH"] = os.pathsep.join([FOLDER, *others])
