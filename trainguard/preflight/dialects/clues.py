"""Reads a job's column names and its model's config, which identify the dialect if the keys do not."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from trainguard.checks.config.readers.read import Config
from trainguard.checks.data.readers.files.lines import format_of, refuse_long_lines
from trainguard.checks.data.readers.files.loading import local_files
from trainguard.compat.datasets_ import no_download_count
from trainguard.preflight.dialects.keys import LOADERS


@dataclass
class Clues:
    """Each is read on first use, and is empty if reading fails. The check that follows reports why."""

    config: Config

    @cached_property
    def columns(self) -> frozenset[str]:
        """The columns of the training data, from its metadata or its first row."""
        with suppress(Exception):
            path, options, split = self._data()
            files = local_files(path, options.get("data_files"))
            for file in (file for paths in files.values() for file in paths if format_of(file)):
                refuse_long_lines(file)
            from datasets import load_dataset

            with no_download_count():
                streams = load_dataset(path, streaming=True, **options)
                rows = streams.get(split) or next(iter(streams.values()))
                return frozenset(rows.column_names or next(iter(rows)))
        return frozenset()

    @cached_property
    def architecture(self) -> str:
        return next(iter(self._model.get("architectures") or ()), "")

    @cached_property
    def kind(self) -> str | None:
        """The model is `encoder-decoder`, `masked` or `causal`."""
        if not self._model:
            return None
        from trainguard.compat.transformers_.weightless import head_kind

        return head_kind(self._model)

    @cached_property
    def _model(self) -> dict[str, Any]:
        """The contents of config.json. No custom model code is run."""
        value = self.config.value
        if not isinstance(name := value("config_name") or value("model_name_or_path"), str):
            return {}
        with suppress(Exception):
            from transformers import PretrainedConfig

            options = {"revision": value("model_revision"), "cache_dir": value("cache_dir"), "token": value("token")}
            return PretrainedConfig.get_config_dict(name, **options)[0]
        return {}

    def _data(self) -> tuple[str, dict[str, Any], str]:
        """The arguments of `load_dataset`, and the training split's name. Raises if the config has none."""
        value = self.config.value
        options = {"cache_dir": value("cache_dir"), "token": value("token")}
        if value("datasets"):
            part = value("datasets")[0]
            options |= {key: part.get(key) for key in ("name", "data_dir", "data_files")}
            return part["path"], options, part.get("split", "train").partition("[")[0]
        if value("dataset_name"):
            options["name"] = value("dataset_config_name") or value("dataset_config")
            return value("dataset_name"), options, value("dataset_train_split") or "train"
        return LOADERS[Path(value("train_file")).suffix.lower()], options | {"data_files": value("train_file")}, "train"
