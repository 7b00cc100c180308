"""Which framework has built a trainer, and where that keeps its length limit.

As of Axolotl 0.19, LLaMA-Factory 0.9 and ms-swift 4.6.
"""

from typing import Any

from trainguard.core.facts.setup import Framework


def framework_of(trainer: Any) -> Framework | None:
    packages = {kind.__module__.partition(".")[0] for kind in type(trainer).__mro__}
    if "axolotl" in packages:
        return Framework("axolotl", _limit(trainer.args, "max_length", "max_seq_length"))
    if "swift" in packages:
        return Framework("swift", _limit(vars(trainer).get("template"), "max_length"))
    if "llamafactory" in packages:
        held = (vars(callback).get("data_args") for callback in trainer.callback_handler.callbacks)
        limit = _limit(data := next(filter(None, held), None), "cutoff_len")
        return Framework("llamafactory", limit and limit + bool(getattr(data, "packing", False)))
    return None


def _limit(owner: Any, *names: str) -> int | None:
    return next((value for name in names if isinstance(value := getattr(owner, name, None), int) and value > 0), None)
