"""The scripts' own keys, and what can be said about them without a training library."""

from dataclasses import dataclass
from pathlib import Path

from trainguard.preflight.config_files.read import Config
from trainguard.preflight.config_files.types import typed_values
from trainguard.preflight.dialects.script_keys import ScriptKeys
from trainguard.preflight.errors import BadInput, EmptySplit

LOADERS = {".txt": "text", ".csv": "csv", ".json": "json", ".jsonl": "json", ".parquet": "parquet"}
MASKED_ONLY = ("line_by_line", "pad_to_max_length", "mlm_probability")
CAUSAL_ONLY = ("keep_linebreaks",)
_POSITIVE = ("block_size", "max_seq_length", "max_train_samples", "max_eval_samples", "preprocessing_num_workers")


@dataclass(frozen=True)
class Keys(ScriptKeys):
    model_type: str | None = None
    config_overrides: str | None = None
    dtype: str | None = None
    torch_dtype: str | None = None
    attn_implementation: str | None = None

    validation_split_percentage: int = 5
    streaming: bool = False
    keep_linebreaks: bool = True
    block_size: int | None = None
    max_seq_length: int | None = None
    line_by_line: bool = False
    pad_to_max_length: bool = False
    mlm_probability: float = 0.15

    @property
    def files(self) -> dict[str, str]:
        """Data files by split. `dataset_name` wins over them."""
        named = {"train": self.train_file, "validation": self.validation_file}
        return {} if self.dataset_name else {split: file for split, file in named.items() if file}


def read_keys(config: Config) -> Keys:
    keys = Keys(**typed_values(config, Keys))

    def require(holds: object, message: str, *about: str) -> None:
        if not holds:
            raise BadInput("config", message, config.where(*about))

    require(keys.model_name_or_path or keys.config_name or keys.model_type, "no model is named: set model_name_or_path")
    require(keys.model_name_or_path or keys.tokenizer_name, "without model_name_or_path, set tokenizer_name")
    require(keys.dataset_name or keys.train_file, "no training data is named: set train_file or dataset_name")
    for name in _POSITIVE:
        value = getattr(keys, name)
        require(value is None or value > 0, f"{name} must be at least 1, not {value}", name)
    require(0 <= keys.mlm_probability <= 1, "mlm_probability must be from 0 to 1", "mlm_probability")
    percentage = "validation_split_percentage"
    require(0 <= keys.validation_split_percentage < 100, f"{percentage} must be from 0 to 99", percentage)
    require(
        not (keys.config_overrides and (keys.model_name_or_path or keys.config_name)),
        "config_overrides goes with model_type, not with model_name_or_path or config_name",
        "config_overrides",
    )
    for name in ("model_name_or_path", "config_name", "tokenizer_name"):
        source = getattr(keys, name) or ""
        is_path = source.startswith((".", "/", "~")) or source.count("/") > 1  # A hub id is `name` or `owner/name`.
        if is_path and not Path(source).exists():
            raise BadInput("model", f"{name} {source!r} {_absent(source)}", config.where(name))
    for split, file in keys.files.items():
        _require_data(file, split, config.where(f"{split}_file"))
    return keys


def _require_data(file: str, split: str, where: str) -> None:
    path = Path(file)
    is_plain_path = "://" not in file and not any(wildcard in file for wildcard in "*?[")
    if is_plain_path and not path.exists():
        raise BadInput("data", f"{split}_file {file!r} {_absent(file)}", where)
    if path.suffix.lower() not in LOADERS:
        raise BadInput("data", f"{split}_file must be a file that ends in {', '.join(LOADERS)}, not {file!r}", where)
    if is_plain_path and path.stat().st_size == 0:
        raise empty_file(file, split, where)


def empty_file(file: str, split: str, where: str) -> EmptySplit:
    return EmptySplit(f"the data set is empty: {file} has no rows", where, split=split, fix="name data that has text")


def _absent(path: str) -> str:
    return "does not exist" + ("" if Path(path).is_absolute() else f" (paths are relative to {Path.cwd()})")
