"""Python imports this at startup. It may be a different interpreter from trainguard's, with its own `sitecustomize`.

So this file must compile on any Python 3, and loads trainguard by its path, without adding to `sys.path`.
"""

import os
import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path

_OLDEST = (3, 11)


def _start() -> None:
    here = Path(__file__).parent
    sys.path[:] = [entry for entry in sys.path if Path(entry) != here]
    is_checked = "TRAINGUARD_CHECK" in os.environ
    try:
        if sys.version_info >= _OLDEST:
            _load_package(here.parents[1])
            module = (
                "trainguard.preflight.side_effects.children" if is_checked else "trainguard.runtime.guarded_program"
            )
            import_module(module).start_child()
    except Exception as error:
        if is_checked:  # Python would print the error and continue outside the sandbox.
            print(f"trainguard cannot run this Python in a check: {error!r}", file=sys.stderr, flush=True)
            os._exit(1)
        raise
    finally:
        this = sys.modules.pop(__name__)
        sys.modules[__name__] = import_module(__name__) if find_spec(__name__) else this


def _load_package(folder: Path) -> None:
    spec = spec_from_file_location("trainguard", folder / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules["trainguard"] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules["trainguard"])


if __name__ == "sitecustomize":
    _start()
