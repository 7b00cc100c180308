"""The installed libraries will not read a key of the config.

Why: TRL's scripts drop such a key in silence, so the job trains with the default: no warm-up, another length, another
dtype. `trl sft` and Transformers' scripts stop on it, once the job has left the queue. Of two equal keys only the last
counts. A renamed, misspelt or repeated key is an error, any other a warning, and one that is deprecated but still read
a note. So is an unknown key in a recipe whose reward names show that the project has a script of its own.

Example:
    max_seq_length: 8192    # in a recipe for `trl sft`

Fix:
    max_length: 8192

Quiet for: `env`, the launcher keys that TRL passes on (such as `num_processes`), and a key that overrides a YAML merge.

Reports: https://github.com/hiyouga/LlamaFactory/issues/8133
"""

from trainguard.checks.config.facts import KeyProblem
from trainguard.core.findings import Severity
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "error", "warning", "note", commands=("check",))

_WORDING: dict[str, tuple[Severity, str, str]] = {
    "renamed": ("error", "{key!r} is not read by {reader}; today it is {other!r}", "write {other}"),
    "misspelt": ("error", "{key!r} is not read by {reader}; {other!r} is", "write {other}"),
    "repeated": ("error", "{key!r} is given again at {other}, and only the last one counts", "keep one of them"),
    "refused": ("error", "{reader} refuses the unknown key {key!r}", "remove it"),
    "removed": ("warning", "{key!r} is no longer read by {reader}", "remove it"),
    "unknown": ("warning", "{key!r} is not read by {reader}", "remove it, or name the right dialect with --dialect"),
    "own": ("note", "{key!r} is not read by {reader}, and is taken for a key of your own script", "none, if it is"),
    "deprecated": ("note", "{key!r} is deprecated, but still read", "replace it before you upgrade"),
}


def judge(fact: KeyProblem, setup: Setup) -> Findings:
    severity, *templates = _WORDING[fact.kind]
    message, fix = (text.format(key=fact.key[:100], reader=fact.reader, other=fact.other) for text in templates)
    if fact.kind == "unknown" and fact.other:
        message += f"; the nearest known key is {fact.other!r}"
    evidence = {"key": fact.key[:100], "kind": fact.kind}
    if fact.kind in ("renamed", "misspelt"):
        evidence["replacement"] = fact.other
    fix = f"{fix}: {fact.advice}" if fact.advice else fix
    yield RULE.finding(severity, message, fix=fix, location=fact.where, evidence=evidence)
