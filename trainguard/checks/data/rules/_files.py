"""Shared by the rules about data files."""

from trainguard.checks.data.facts import FileProblem


def fix_of(problem: FileProblem) -> str:
    return problem.fix[:1].upper() + problem.fix[1:]
