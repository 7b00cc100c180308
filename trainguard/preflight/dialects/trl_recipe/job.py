"""Builds TRL's own trainer from a recipe, as its scripts do."""

import copy
import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import transformers
import trl

from trainguard.compat import trl_trainers
from trainguard.findings import Skipped
from trainguard.preflight.config_files.read import Config
from trainguard.preflight.config_files.types import field_names, typed_values, unread_keys
from trainguard.preflight.dialects import Job
from trainguard.preflight.dialects.trl_recipe.data import load_splits
from trainguard.preflight.dialects.trl_recipe.model import Source
from trainguard.preflight.errors import BadInput, Reported, as_bad_input, cause
from trainguard.preflight.intake import Intake
from trainguard.preflight.scan.preparation import watching_preparation
from trainguard.preflight.user_collator import make_collator
from trainguard.settings import resolve

_QUANTISATION = ("load_in_4bit", "load_in_8bit")
_PACKED_LEAK = "packed-sample-leak"


def build_job(
    config: Config,
    method: str,
    schemas: tuple[type, ...],
    scratch: Path | None,
    collator: Callable[..., Any] | None,
    intake: Intake | None,
    *,
    weights: bool,
) -> Job:
    values = [copy.deepcopy(typed_values(config, schema)) for schema in schemas]
    given = {key: value for part in values for key, value in part.items()}
    if not given.get("model_name_or_path"):
        raise BadInput("config", "no model is named: set model_name_or_path", str(config.path))
    disabled: list[str] = []
    with as_bad_input("config", "TRL refuses these arguments", str(config.path)):
        if scratch:
            values[1], disabled = trl_trainers.arguments(values[1], scratch)
        else:
            os.environ.update({key: str(value) for key, value in given.get("env", {}).items()})
        with as_bad_input("config", "TRL refuses this mixture", config.where("datasets")):
            mixture = schemas[3](**values[3])
        script, args, model_args = (schema(**part) for schema, part in zip(schemas[:3], values, strict=False))
        peft_config = trl.get_peft_config(model_args)
        options = {
            "revision": model_args.model_revision,
            "trust_remote_code": given.get("trust_remote_code", False),
            "attn_implementation": model_args.attn_implementation,
            "dtype": model_args.dtype,
            **(args.model_init_kwargs or {}),
        }
    source = Source(model_args.model_name_or_path, options, config.where("model_name_or_path"))
    if scratch:
        disabled += [*source.disabled, *(key for key in (*_QUANTISATION, "env") if given.get(key))]

    # The data comes first, so that its faults are found even where the model cannot be reached.
    rows, files = load_splits(config, script, mixture, args, intake)
    tokenizer = source.tokenizer(source.config())
    parts = {
        "args": args,
        "train_dataset": rows["train"],
        "eval_dataset": rows.get("eval"),
        "processing_class": tokenizer,
        "data_collator": make_collator(collator, tokenizer) if collator else None,
        "peft_config": peft_config,
    }
    kind = getattr(trl, f"{method}Trainer")
    transformers.set_seed(args.seed)
    with ExitStack() as stack:
        stack.enter_context(as_bad_input("config", "TRL refuses this job", str(config.path)))
        if scratch or not source.has_weights:
            args.model_init_kwargs = None
            roles = ("model", "ref_model") if method == "DPO" and peft_config is None else ("model",)
            for role in roles:
                transformers.set_seed(args.seed)
                parts[role] = source.model(checking=bool(scratch), weights=weights or not scratch)
                if scratch and not weights:
                    stack.enter_context(trl_trainers.without_values(parts[role]))
        else:
            quantisation = trl.get_quantization_config(model_args)
            args.model_init_kwargs = options | ({"quantization_config": quantisation} if quantisation else {})
            parts["model"] = source.name
        if intake:
            stack.enter_context(watching_preparation(intake, files))
        try:
            trainer = (trl_trainers.for_checking(kind) if scratch else kind)(**parts)
        except Exception as error:
            if intake and intake.has_found("chat-role-unknown", "data-file-misread", "column-missing"):
                raise Reported("data", f"TRL cannot prepare the rows: {cause(error)}") from error
            raise

    if intake and "attn_implementation" in disabled and (given.get("packing") or given.get("padding_free")):
        _leave_borders_unjudged(intake, options["attn_implementation"])
    unread = unread_keys(config, set().union(*map(field_names, schemas)))
    if mixture.datasets and script.dataset_name:
        unread.append(f"{config.where('dataset_name')}: 'dataset_name' is not read, as datasets is set")
    return Job(trainer, unread, disabled)


def _leave_borders_unjudged(intake: Intake, attention: str) -> None:
    """What keeps packed documents apart is the job's own kernel, and the stand-in for it proves nothing."""
    ignored = resolve(**intake.settings).ignore
    if _PACKED_LEAK not in ignored:
        intake.settings["ignore"] = [*ignored, _PACKED_LEAK]
        intake.feed(Skipped(_PACKED_LEAK, f"{attention} does not run in a check; the live guard judges it"))
