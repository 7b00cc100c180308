import subprocess
import sys


def test_all_of_the_guards_code_in_a_step_has_a_timer():
    result = subprocess.run([sys.executable, "-m", "benchmarks.in_place", "2"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "the guard's share: " in result.stdout
