"""Describes a job's model and dataset for the report's header, without calling any of their code."""

from math import prod
from pathlib import Path
from typing import Any

from torch import nn

from trainguard.compat import models
from trainguard.compat.datasets_ import is_arrow
from trainguard.core.report_data import JobDescription
from trainguard.render.text import counted

_NAMED_FILES = 3


def read_job(model: nn.Module, dataset: Any = None) -> JobDescription:
    return JobDescription(_model_name(model), "" if dataset is None else _data_name(dataset))


def _model_name(model: nn.Module) -> str:
    base = models.without_adapters(model)
    source = getattr(vars(base).get("config"), "__dict__", {}).get("_name_or_path")
    size = sum(prod(_stored_shape(each)) for each in model.parameters() if not nn.parameter.is_lazy(each))
    kind = f"{type(base).__name__}, {counted(size, 'parameter')}"
    return f"{source} ({kind})" if source else kind


def _stored_shape(parameter: Any) -> tuple[int, ...]:
    """A 4-bit weight packs two values into a byte, and stores its real shape in `quant_state`."""
    return getattr(vars(parameter).get("quant_state"), "shape", None) or models.full_shape(parameter)


def _data_name(dataset: Any) -> str:
    info = getattr(dataset, "__dict__", {}).get("_info")
    files = [name for name in getattr(info, "download_checksums", None) or () if "://" not in name]
    names = [Path(name).name for name in files[:_NAMED_FILES]] + ["..."] * (len(files) > _NAMED_FILES)
    name = ", ".join(names) or getattr(info, "dataset_name", None) or type(dataset).__name__
    has_plain_length = type(dataset) in (list, tuple) or is_arrow(dataset)
    return f"{name} ({counted(len(dataset), 'row')})" if has_plain_length else name
