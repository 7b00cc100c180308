"""Python imports this as it starts. It may be another Python than trainguard's, with a `sitecustomize` of its own."""

import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path


def _start() -> None:
    here = Path(__file__).parent
    sys.path[:] = [*(entry for entry in sys.path if Path(entry) != here), str(here.parents[3])]
    try:
        import_module("trainguard.preflight.harmless.children").start_child()
    finally:
        sys.path.pop()
    this = sys.modules.pop(__name__)
    sys.modules[__name__] = import_module(__name__) if find_spec(__name__) else this


if __name__ == "sitecustomize":
    _start()
