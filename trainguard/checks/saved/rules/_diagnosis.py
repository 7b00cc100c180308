"""The result of one diagnosis of `saved-model-differs`, and the wording that the diagnoses share."""

from collections.abc import Sequence
from typing import NamedTuple

from trainguard.checks.saved.facts import Change, Names, Reloaded
from trainguard.core.findings import Severity
from trainguard.core.wording import KEPT, some


class Diagnosis(NamedTuple):
    message: str
    fix: str
    severity: Severity = "error"


def tensors(names: Names) -> str:
    return names[0] if len(names) == 1 else f"{len(names):,} tensors ({some(names)})"


def config_changes(settings: Sequence[Change]) -> str:
    return some([f"{name} was {before!r} in the run and is now {now!r}" for name, before, now in settings])


def add_to_modules_to_save(names: Names) -> str:
    layers = list(dict.fromkeys(name.split(".")[-2:][0] for name in names))[:KEPT]
    return f"Train with modules_to_save={layers} in the adapter's config"


def missing_weights(saved: Reloaded, names: Names) -> Diagnosis:
    if saved.kind == "adapter":
        return Diagnosis(
            f"Missing weights: neither the adapter nor {saved.base} has {tensors(names)}, so each load initializes "
            "them randomly",
            add_to_modules_to_save(names),
        )
    return Diagnosis(
        f"Missing weights: the folder lacks {tensors(names)}, so each load initializes them randomly",
        "Save the whole trained model with save_pretrained",
    )
