"""Tells from a config's keys which program it is for. Imports no training library."""

import re
import shlex

from trainguard.preflight.config_files.launch import RECIPE_KEYS, is_deepspeed, is_launch
from trainguard.preflight.config_files.read import Config
from trainguard.preflight.dialects import DIALECTS, TRL_DPO, TRL_SFT, Dialect


def _keys(names: str) -> frozenset[str]:
    return frozenset(names.split())


# Keys, old ones included, that tell Transformers' scripts from TRL's. Keys that both have are in neither set.
_SCRIPTS = _keys("train_file validation_file test_file config_name tokenizer_name max_train_samples overwrite_cache")
_TRL = _keys(
    "use_peft lora_r lora_alpha lora_dropout lora_target_modules load_in_4bit load_in_8bit datasets dataset_mixer "
    "dataset_mixture dataset_splits dataset_config dataset_train_split dataset_test_split dataset_num_proc "
    "dataset_streaming max_length padding_free model_init_kwargs chat_template env accelerate_config num_processes "
    "nproc_per_node num_machines loss_type"
)
_SFT_LOSSES = (None, "nll", "dft", "chunked_nll")

# Each entry has a program, keys of which any two identify it, and the arguments of its own entry point.
_UNSUPPORTED = (
    (
        "an Axolotl",
        _keys("base_model sequence_len micro_batch_size val_set_size sample_packing dataset_prepared_path adapter"),
        "axolotl.cli.train",
    ),
    (
        "a LLaMA-Factory",
        _keys("stage finetuning_type cutoff_len template lora_target dataset_dir plot_loss pref_beta"),
        "llamafactory.cli train",
    ),
    (
        "a TRL GRPO",
        _keys("num_generations reward_funcs reward_weights use_vllm vllm_mode scale_rewards"),
        "trl.scripts.grpo --config",
    ),
    ("a TRL KTO", _keys("desirable_weight undesirable_weight"), "trl.scripts.kto --config"),
)
_MODEL = _keys("architectures transformers_version vocab_size hidden_size")


def recognise(config: Config) -> Dialect:
    """Raises `BadInput`, with the command to use, for a file that is in no dialect."""
    _refuse_unsupported(config)
    keys = config.entries.keys()
    own = {dialect: len(keys & _keys(dialect.markers)) for dialect in DIALECTS.values()}
    own[TRL_DPO] += config.value("loss_type") not in _SFT_LOSSES and not own[TRL_SFT]
    script = max((dialect for dialect in own if not dialect.is_trl), key=own.__getitem__)
    trl = max(TRL_SFT, TRL_DPO, key=own.__getitem__)
    for_script, for_trl = len(keys & _SCRIPTS) + own[script], len(keys & _TRL) + own[trl]
    # Where the keys leave it open, a command in a comment or a word of the file's name decides.
    hint = re.search(r"#.*\btrl (sft|dpo)\b", config.text) or re.search(
        r"(?<![a-z])(sft|dpo)(?![a-z])", config.path.name.lower()
    )
    if (for_script and for_script >= for_trl) or not (for_trl or hint):
        return script
    return DIALECTS[f"trl-{hint[1]}"] if hint and not own[trl] else trl


def _refuse_unsupported(config: Config) -> None:
    keys, path = config.entries.keys(), shlex.quote(str(config.path))
    for program, markers, entry_point in _UNSUPPORTED:
        alone = "base_model" in markers & keys and "model_name_or_path" not in keys
        if len(keys & markers) >= 2 or alone:
            raise config.error(
                f"this is {program} config, which only its own entry point can turn into a job. "
                f"Check it with: trainguard check -m {entry_point} {path}"
            )
    if is_launch(config) or is_deepspeed(config):
        kind = "an accelerate launch" if is_launch(config) else "a DeepSpeed"
        advice = f"Check it against one with: trainguard check --accelerate-config {path} RECIPE"
        raise config.error(f"this is {kind} config, not a training recipe. {advice}")
    if keys & _MODEL and not keys & RECIPE_KEYS:
        advice = f"Name its folder in one: model_name_or_path: {config.path.parent}"
        raise config.error(f"this is a model's config, not a training recipe. {advice}")
