"""`python -m tests.emulated_cuda [-m MODULE | SCRIPT] ARGS` runs an unedited program on the emulated device."""

import runpy
import sys
from pathlib import Path

from tests.emulated_cuda import install

install()
if sys.argv[1] == "-m":
    del sys.argv[:2]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
else:
    del sys.argv[0]
    sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
    runpy.run_path(sys.argv[0], run_name="__main__")
