import subprocess
import sys
from pathlib import Path

import pytest

from trainguard.runtime.run_script import launch, missing

REPORT = """\
import sys, __main__
print(sys.argv, sys.path[0], __name__, __file__, __package__, vars(__main__) is globals())
"""


@pytest.mark.parametrize(("target", "module"), [("jobs/main.py", False), ("jobs.main", True)])
def test_the_target_sees_what_python_would_show_it(target, module, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("jobs").mkdir()
    Path("jobs/main.py").write_text(REPORT)
    command = [sys.executable, *(["-m"] if module else []), target, "--rate", "1"]
    monkeypatch.setattr(sys, "argv", sys.argv[:])
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    assert missing(target, module=module) is None
    launch(target, ["--rate", "1"], module=module)
    sys.modules.pop("jobs", None)
    assert capsys.readouterr().out == subprocess.check_output(command, text=True, timeout=60)


@pytest.mark.parametrize(("target", "module"), [("absent.py", False), ("absent.main", True), ("a/b.py", True)])
def test_a_missing_target_is_named(target, module):
    assert target.partition(".")[0] in missing(target, module=module)
