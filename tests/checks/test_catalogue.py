import subprocess
import sys
from pathlib import Path

import pytest

from trainguard import Finding
from trainguard.core.catalogue import catalogue
from trainguard.core.rule import SECTIONS
from trainguard.render.text import finding_text


@pytest.mark.parametrize("rule", catalogue().values(), ids=catalogue())
def test_every_rule_is_documented_and_judges_something(rule):
    assert rule.summary.endswith(".")
    assert [section for section in SECTIONS if f"\n{section}:" not in rule.doc] == []
    assert rule.checks
    assert rule.severities


def test_a_rendered_finding_keeps_text_as_text():
    finding = Finding("a-rule", "note", "red \x1b[31m\rtext", "do this", 3, (1,), "train", (4, 5), "a.py:1", 2)
    assert finding_text(finding) == (
        "note[a-rule]: red \\x1b[31m\\rtext\n"
        "  where: a.py:1\n"
        "         step 3, rank 1, train rows 4 5, found 2 times\n"
        "  fix:   do this"
    )


def fact_tests(family="*"):
    return sorted(Path(__file__).parent.glob(f"{family}/test_facts*.py"))


@pytest.mark.parametrize("rule", catalogue().values(), ids=catalogue())
def test_every_rule_is_tested_on_facts(rule):
    assert any(f'"{rule.id}"' in path.read_text(encoding="utf-8") for path in fact_tests(rule.family))


def test_the_tests_on_facts_need_no_torch():
    imports = "".join(f"import tests.checks.{path.parent.name}.{path.stem}\n" for path in fact_tests())
    program = f"import sys\n{imports}assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[2], check=True)
