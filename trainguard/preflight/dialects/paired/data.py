"""Loads the splits, and maps them to the rows that Trainer gets."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from trainguard.compat.datasets_ import load_dataset, means_no_rows
from trainguard.preflight.config_files.read import Config
from trainguard.preflight.data_files import diagnosing, inspect_loaded, local_files
from trainguard.preflight.dialects.language_modeling.keys import LOADERS, Keys, empty_file
from trainguard.preflight.errors import BadInput, EmptySplit, as_bad_input
from trainguard.preflight.intake import Intake

Columns = dict[str, list[Any]]


class Splits:
    """The raw data, by the scripts' names for its splits: `train` and `validation`."""

    def __init__(self, config: Config, keys: Keys, intake: Intake) -> None:
        self._config, self._keys, self._intake = config, keys, intake
        self._files = local_files(keys.dataset_name, keys.files or None)
        first = "dataset_name" if keys.dataset_name else "train_file"
        source = keys.dataset_name or keys.files["train"]
        path = keys.dataset_name or LOADERS[Path(source).suffix.lower()]
        options = {"name": keys.dataset_config_name} if keys.dataset_name else {"data_files": keys.files}
        with (
            as_bad_input("data", f"cannot load the data {source!r}", config.where(first)),
            diagnosing(intake, self._files),
        ):
            try:
                self.raw = dict(load_dataset(path, cache_dir=keys.cache_dir, token=keys.token, **options))
            except Exception as error:
                if means_no_rows(error) and len(keys.files) < 2:
                    raise empty_file(source, "train", config.where(first)) from error
                raise

    def where(self, split: str) -> str:
        return self._config.where("dataset_name", f"{split}_file", "train_file")

    def choose(self, *, evaluates: bool, train: str | None = None, validation: str | None = None) -> None:
        """Keep the splits that the run reads. `train` and `validation` are their names in the data."""
        names = {"train": train or "train"} | ({"validation": validation or "validation"} if evaluates else {})
        for split, name in names.items():
            if name not in self.raw:
                message = f"the run needs a split named {name!r}, and the data has only {', '.join(self.raw)}"
                raise BadInput("data", message, self.where(split))
        self.raw = {split: self.raw[name] for split, name in names.items()}
        self._files = {split: self._files.get(name, []) for split, name in names.items()}

    def require(self, columns: Sequence[str]) -> None:
        for split, rows in self.raw.items():
            inspect_loaded(self._intake, rows, self._files[split], split, [tuple(columns)])
            if absent := [name for name in columns if name not in rows.column_names]:  # The rule may be ignored.
                raise BadInput("data", f"the {split} split has no column {absent[0]!r}", self.where(split))

    def mapped(self, encode: Callable[[Columns], Columns], *, keep_columns: bool) -> dict[str, Any]:
        keys, prepared = self._keys, {}
        for split, rows in self.raw.items():
            limit = keys.max_train_samples if split == "train" else keys.max_eval_samples
            with as_bad_input("data", f"cannot tokenize the {split} split", self.where(split)):
                prepared[split] = (rows if limit is None or limit >= len(rows) else rows.select(range(limit))).map(
                    encode,
                    batched=True,
                    remove_columns=None if keep_columns else rows.column_names,
                    num_proc=keys.preprocessing_num_workers,
                    load_from_cache_file=not keys.overwrite_cache,
                )
            if len(prepared[split]) == 0:
                message = f"the data set is empty: the {split} split has no row with both an input and an answer"
                raise EmptySplit(message, self.where(split), split=split, fix="name data that has text")
        return prepared


def texts(batch: Columns, column: str) -> list[str]:
    for text in batch[column]:
        if not isinstance(text, str):
            raise ValueError(f"a row holds {text!r:.60} in the column {column!r}, which is not text")
    return batch[column]
