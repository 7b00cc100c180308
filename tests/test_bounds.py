"""`make test-oldest` runs the very versions that pyproject.toml gives as its lower bounds."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]


def versions(lines, operator):
    requirements = [Requirement(line) for line in lines if not line.startswith("#")]
    return {each.name: [part.version for part in each.specifier if part.operator == operator] for each in requirements}


def test_the_oldest_versions_are_the_lower_bounds():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    bounds = versions(project["dependencies"] + project["optional-dependencies"]["trl"], ">=")
    assert versions((ROOT / "constraints-oldest.txt").read_text().splitlines(), "==") == bounds
