"""The arguments, the model and the Trainer."""

from pathlib import Path
from typing import Any

import transformers

from trainguard.compat.transformers_ import weightless
from trainguard.preflight.config_files.read import Config
from trainguard.preflight.config_files.types import typed_values
from trainguard.preflight.dialects.language_modeling.keys import Keys
from trainguard.preflight.dialects.language_modeling.model import dtype_of, has_weight_files, hub_options
from trainguard.preflight.errors import BadInput, as_bad_input


def read_arguments(config: Config, schema: type, scratch: Path | None) -> tuple[Any, list[str]]:
    """Trainer's arguments, and the names of those that were switched off for the check."""
    values, disabled = typed_values(config, schema), list[str]()
    with as_bad_input("config", "Trainer refuses these arguments", str(config.path)):
        if scratch:
            values, disabled = weightless.arguments(values, scratch)
        return schema(**values), disabled


def pad_multiple(config: Config) -> int | None:
    return 8 if typed_values(config, transformers.TrainingArguments).get("fp16") else None


def require_positive(config: Config, keys: Any, *names: str) -> None:
    for name in names:
        if (value := getattr(keys, name)) is not None and value < 1:
            raise BadInput("config", f"{name} must be at least 1, not {value}", config.where(name))


def load_model(auto: Any, config: Config, keys: Keys, model_config: Any, *, weights: bool, **loading: Any) -> Any:
    source, dtype = keys.model_name_or_path, dtype_of(config, keys, model_config)
    with as_bad_input("model", "cannot build the model", config.where("model_name_or_path", "config_name")):
        if not weights:
            return weightless.model(auto, model_config, trust_remote_code=keys.trust_remote_code, dtype=dtype)
        if source and has_weight_files(source):
            return auto.from_pretrained(source, config=model_config, dtype=dtype, **loading, **hub_options(keys))
        return auto.from_config(model_config, trust_remote_code=keys.trust_remote_code, dtype=dtype)


def make_trainer(cls: type, config: Config, rows: dict[str, Any], **parts: Any) -> Any:
    with as_bad_input("config", "Trainer refuses this job", str(config.path)):
        return cls(train_dataset=rows["train"], eval_dataset=rows.get("validation"), **parts)
