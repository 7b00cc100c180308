"""Preflight of a script: run it up to its first `trainer.train()`, and check that trainer."""

from collections.abc import Sequence

from trainguard.engine.reporter import Reporter
from trainguard.preflight.errors import BadInput
from trainguard.runtime.run_script import missing


def check_script(
    target: str,
    arguments: Sequence[str],
    *,
    module: bool,
    reporter: Reporter,
    max_rows: int | None = None,
    load_weights: bool = False,
) -> None:
    """Fills `reporter.report`. Raises `BadInput` where the script does not get as far as training."""
    if reason := missing(str(target), module=module):
        raise BadInput("script", reason)
    from trainguard.preflight.script_run import ScriptRun  # Imports torch, which a wrong name need not wait for.

    ScriptRun(str(target), reporter, max_rows=max_rows, load_weights=load_weights).run(arguments, module=module)
