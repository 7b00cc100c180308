"""The opening and closing lines show once, however the program has configured logging."""

import subprocess
import sys

import pytest

WARNINGS_ONLY = """
class Quiet(logging.Logger):
    def __init__(self, name):
        super().__init__(name)
        self.addFilter(lambda record: record.levelno >= logging.WARNING)
logging.setLoggerClass(Quiet)
logging.basicConfig(handlers=[logging.StreamHandler(sys.stdout), logging.FileHandler("log")])
logging.root.handlers[0].addFilter(lambda record: record.levelno >= logging.WARNING)
"""
TWO_STREAMS = """
logging.basicConfig(handlers=[logging.StreamHandler(sys.stdout), logging.StreamHandler()])
logging.root.handlers[0].addFilter(lambda record: record.levelno < logging.WARNING)
logging.root.handlers[1].setLevel(logging.WARNING)
"""


@pytest.mark.parametrize(
    ("setup", "counts"),
    [
        ("", [1, 1]),
        ("logging.basicConfig()", [1, 1]),
        (WARNINGS_ONLY, [1, 1]),
        (TWO_STREAMS, [1, 1]),
        ("logging.basicConfig(filename='log')", [0, 0]),
        ("logging.getLogger('trainguard').setLevel('WARNING')", [0, 1]),
    ],
    ids=["none", "basic", "warnings only", "two streams", "a file", "silenced"],
)
def test_each_line_reaches_the_terminal_once(tmp_path, setup, counts):
    says = "from trainguard.engine.log import logger; logger.info('opening'); logger.warning('finding')"
    command = [sys.executable, "-c", f"import logging, sys\n{setup}\n{says}"]
    said = subprocess.check_output(command, cwd=tmp_path, stderr=subprocess.STDOUT, text=True, timeout=60)
    assert [said.count("opening"), said.count("finding")] == counts
