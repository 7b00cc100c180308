"""The config has a key that the installed libraries do not read.

Why: TRL's scripts silently drop such a key, so the job trains with the default, such as no warmup or another length.
`trl sft` and the Transformers scripts crash on it, once the job has left the queue. If a key appears twice, only the
last value is used.

A renamed, misspelt or duplicate key is an error, and so is a key that the program rejects. A key counts as misspelt if
it is at least 85% similar to a known key, has the same letters, or is a common short form such as `lr`. Any other
unknown key is a warning. A deprecated key that still works is a note. So is an unknown key in a config whose reward
names show that the project has a custom script. At most 200 unknown keys are listed. In a config for Axolotl,
LLaMA-Factory or ms-swift, only top-level keys are compared.

Example:
    max_seq_length: 8192    # in a config for `trl sft`

Fix:
    max_length: 8192

Quiet for: `env`, the launcher keys that TRL passes on (such as `num_processes`), and a key that overrides a YAML merge.

Reports: https://github.com/hiyouga/LlamaFactory/issues/8133
"""

from trainguard.checks.config.facts import KeyProblem
from trainguard.core.findings import Severity
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "error", "warning", "note", commands=("check",), otherwise="no config file was checked")

_WORDING: dict[str, tuple[Severity, str, str]] = {
    "misspelt": ("error", "Unknown key {key!r}. Did you mean {other!r}?", "Rename it to {other}"),
    "renamed": ("error", "Outdated key {key!r}: {reader} now calls it {other!r}", "Rename it to {other}"),
    "repeated": (
        "error",
        "Duplicate key {key!r}: it is set again at {other}, and only the last value is used",
        "Remove one of the two {key} entries",
    ),
    "refused": ("error", "Unknown key {key!r}: {reader} rejects it", "Remove {key}"),
    "removed": ("warning", "Outdated key {key!r}: {reader} no longer reads it", "Remove {key}"),
    "unknown": (
        "warning",
        "Unknown key {key!r}: {reader} does not read it",
        "Remove {key}, or pass --dialect if the config is for another program",
    ),
    "own": (
        "note",
        "Unknown key {key!r}: {reader} does not read it, so it is assumed to belong to your custom script",
        "Remove {key}, unless your script reads it",
    ),
    "deprecated": (
        "note",
        "Deprecated key {key!r}: it still works in this version",
        "Nothing to do now. Before you upgrade, look up what replaces {key} in the library's release notes",
    ),
}


def judge(fact: KeyProblem, setup: Setup) -> Findings:
    severity, *templates = _WORDING[fact.kind]
    message, fix = (text.format(key=fact.key[:100], reader=fact.reader, other=fact.other) for text in templates)
    if fact.kind == "unknown" and fact.other:
        message += f". The closest known key is {fact.other!r}"
    evidence = {"key": fact.key[:100], "kind": fact.kind}
    if fact.kind in ("renamed", "misspelt"):
        evidence["replacement"] = fact.other
    if fact.advice and fact.kind == "deprecated":
        fix = f'Replace {evidence["key"]} before you upgrade. Its help text says: "{fact.advice}"'
    elif fact.advice:
        fix += f" ({fact.advice})"
    yield RULE.finding(severity, message, fix=fix, location=fact.where, evidence=evidence)
