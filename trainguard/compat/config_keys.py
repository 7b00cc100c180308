"""How the keys of Transformers, TRL and accelerate have changed, and the keys that their launchers take.

An entry applies only if the installed library lacks the old key and has the new one, so no entry expires.
"""

import dataclasses
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

_MIXTURE = "a list whose entries have `path`, and `name` and `split` where needed"

RENAMED: dict[str, tuple[str, str]] = {
    "torch_dtype": ("dtype", ""),
    "warmup_ratio": ("warmup_steps", "a value below 1 is a fraction of the total steps"),
    "evaluation_strategy": ("eval_strategy", ""),
    "max_seq_length": ("max_length", ""),
    "preprocessing_num_workers": ("dataset_num_proc", ""),
    "dataset_config_name": ("dataset_config", ""),
    "dataset_mixer": ("datasets", _MIXTURE),
    "dataset_mixture": ("datasets", _MIXTURE),
    "dataset_splits": ("datasets", "give each entry a `split`, and use test_split_size for a test set"),
    "chat_template": ("chat_template_path", "save the template as a .jinja file, and give its path"),
    "group_by_length": ("train_sampling_strategy", "and set its value to group_by_length"),
    "no_cuda": ("use_cpu", ""),
    "per_gpu_train_batch_size": ("per_device_train_batch_size", ""),
    "per_gpu_eval_batch_size": ("per_device_eval_batch_size", ""),
    "push_to_hub_model_id": ("hub_model_id", ""),
    "push_to_hub_organization": ("hub_model_id", "as owner/name"),
    "push_to_hub_token": ("hub_token", ""),
    "use_auth_token": ("token", ""),
    "use_liger": ("use_liger_kernel", ""),
    "use_flash_attention_2": ("attn_implementation", "and set its value to flash_attention_2"),
    "include_inputs_for_metrics": ("include_for_metrics", "and set its value to [inputs]"),
    "include_tokens_per_second": ("include_num_input_tokens_seen", ""),
    "dispatch_batches": ("accelerator_config", "as a key inside it"),
    "split_batches": ("accelerator_config", "as a key inside it"),
    "torchdynamo": ("torch_compile_backend", ""),
    "adafactor": ("optim", "and set its value to adafactor"),
}
REMOVED = {
    "overwrite_output_dir": "Trainer writes into an existing folder without it",
    "max_prompt_length": "prompts are no longer truncated, so filter out those that are too long",
    "max_completion_length": "max_length limits prompt and completion together",
    "logging_dir": "set TENSORBOARD_LOGGING_DIR in the environment",
    "save_safetensors": "weights are always saved as safetensors",
}
# Projects that extend TRL's scripts define these old keys themselves.
KEPT_BY_SCRIPTS = ("chat_template", "dataset_mixer", "dataset_mixture")
RENAMED_VALUES = {("packing_strategy", "ffd"): "bfd"}
# Still accepted, though not among the field's choices. Remove when TRL 1.x is dropped.
UNLISTED_VALUES = {("packing_strategy", "bfd-requeue")}


def launcher_keys() -> set[str]:
    """What `trl sft` hands to torchrun or to `accelerate launch`."""
    from accelerate.commands.launch import launch_command_parser
    from torch.distributed.run import get_args_parser

    # argparse has no public list of a parser's options.
    options = [*launch_command_parser()._option_string_actions, *get_args_parser()._option_string_actions]
    return {option[2:] for option in options if option.startswith("--")} - {"help"} | {"accelerate_config"}


def launch_file_keys() -> set[str]:
    from accelerate.commands.config.config_args import ClusterConfig, SageMakerConfig

    names = {field.name for schema in (ClusterConfig, SageMakerConfig) for field in dataclasses.fields(schema)}
    return names | {"fp16", "dynamo_backend"}  # Converted on loading, in accelerate 1.x.


def distributed_types() -> list[str]:
    from accelerate.utils import DistributedType, SageMakerDistributedType

    return list(dict.fromkeys(kind.value for kind in (*DistributedType, *SageMakerDistributedType)))


def trackers() -> list[str]:
    from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK

    return ["none", "all", *INTEGRATION_TO_CALLBACK]


def trl_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """What TRL's configs fill in only when they are built, in 0.24 to 1.x."""
    late = {"bf16": not values.get("fp16"), "gradient_checkpointing": True}
    return {key: value for key, value in late.items() if values.get(key) is None}


def trl_launch_file(name: str) -> Path:
    """TRL's `accelerate_config` is a path, or the name of a file that TRL ships."""
    shipped = Path(str(resources.files("trl") / "accelerate_configs" / f"{name}.yaml"))
    return shipped if not Path(name).is_file() and shipped.is_file() else Path(name)
