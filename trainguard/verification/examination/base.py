"""The model that the run started from. Nothing is downloaded for it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from trainguard.compat import models
from trainguard.engine.bad_input import cause
from trainguard.records.sections import SAMPLES, ModelInfo, Weight
from trainguard.records.weights import read_weights
from trainguard.verification import values
from trainguard.verification.examination.device import move, release
from trainguard.verification.folder import Consent, Folder
from trainguard.verification.loading import Loaded, load_local

# These move a part of the base's weights into the adapter.
_CHANGING_STARTS = ("pissa", "olora", "corda", "loftq", "lora_ga")
_MIN_SIMILARITY = 0.5
_NEW_HEAD = "it has no trained head"


class NoBase(Exception):
    """The message says why."""


def is_base_loaded(folder: Folder) -> bool:
    """Whether turning the adapter off gives the base."""
    start = str(folder.settings.get("adapter_config", {}).get("init_lora_weights"))
    return folder.is_adapter and not start.startswith(_CHANGING_STARTS)


@contextmanager
def base_model(
    folder: Folder, loaded: Loaded, record: ModelInfo, consent: Consent, device: torch.device
) -> Iterator[Any]:
    """Raises `NoBase`. Unless turning the adapter off gives the base, the saved model is freed and unusable."""
    model = loaded.model
    if is_base_loaded(folder):
        if loaded.drawn:
            raise NoBase(_NEW_HEAD)
        with model.disable_adapter():
            yield model
        return
    if not record.base:
        raise NoBase("the model was trained from scratch")
    if Path(record.base) == folder.path.resolve():
        raise NoBase("the run has overwritten it")
    trained = models.without_adapters(model)
    options = {"revision": record.base_revision, "local_files_only": True}
    try:
        config = transformers.AutoConfig.from_pretrained(record.base, trust_remote_code=consent.remote_code, **options)
    except Exception:
        raise NoBase(f"{record.base} is not on this machine, or cannot be read") from None
    if not trained.can_generate() and config.id2label != trained.config.id2label:
        raise NoBase(_NEW_HEAD)
    size = sum(parameter.numel() for parameter in model.parameters())
    release(model, device)
    try:
        base = load_local(type(trained), record, config, size, consent)
    except Exception as error:
        raise NoBase(f"{record.base} cannot be loaded: {cause(error)}") from None
    if base.drawn:
        raise NoBase(_NEW_HEAD)
    if not folder.is_adapter and not _is_start_of(base.model, record):
        raise NoBase(f"the run did not begin with the weights that {record.base} has")
    try:
        move(base.model, device)
        yield base.model
    finally:
        release(base.model, device)


def _is_start_of(base: Any, record: ModelInfo) -> bool:
    """Even a resumed run began near its base, unless it took only the config. A later save may have replaced it."""
    now = read_weights(base)

    def beside(weights: dict[str, Weight]) -> tuple[torch.Tensor, torch.Tensor]:
        names = [
            name for name, w in weights.items() if name in now and w.part == now[name].part and len(w.part or ()) > 1
        ]
        old, new = (torch.tensor(np.array([each[name].values for name in names])) for each in (weights, now))
        return old.reshape(-1, SAMPLES), new.reshape(-1, SAMPLES)

    start, end = beside(record.start_weights or record.weights), beside(record.weights)
    is_replaced = values.same(*end).all() and not values.same(*start).all()
    return not is_replaced and bool(torch.cosine_similarity(*start).mean() > _MIN_SIMILARITY)
