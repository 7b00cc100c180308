"""The keys that all of Transformers' example scripts have in common."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ScriptKeys:
    model_name_or_path: str | None = None
    config_name: str | None = None
    tokenizer_name: str | None = None
    use_fast_tokenizer: bool = True
    model_revision: str = "main"
    cache_dir: str | None = None
    token: str | bool | None = None
    trust_remote_code: bool = False

    dataset_name: str | None = None
    dataset_config_name: str | None = None
    train_file: str | None = None
    validation_file: str | None = None
    max_train_samples: int | None = None
    max_eval_samples: int | None = None
    preprocessing_num_workers: int | None = None
    overwrite_cache: bool = False
