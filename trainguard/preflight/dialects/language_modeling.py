"""Prepares the job as `run_clm.py` and `run_mlm.py` do, but never resizes the embedding or shortens a given length."""

from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import datasets
import transformers

from trainguard.checks.config.readers.read import Config
from trainguard.checks.data.readers.files.loaded import inspect_loaded
from trainguard.checks.data.readers.files.loading import local_files
from trainguard.compat.transformers_ import weightless
from trainguard.engine.bad_input import BadInput, EmptySplit, Reported, as_bad_input
from trainguard.preflight.dialects import ConfigJob, loading, metrics
from trainguard.preflight.dialects.keys import LOADERS
from trainguard.preflight.dialects.keys import LanguageModelingKeys as Keys
from trainguard.preflight.dialects.loading import Columns, ModelLoader

_MASKED_ONLY = ("line_by_line", "pad_to_max_length", "mlm_probability")
_CAUSAL_ONLY = ("keep_linebreaks",)
_FALLBACK_LENGTH = 1024
# Ordinary text has fewer bytes per token, so that the first rows of remote data fill the blocks that are asked for.
_MAX_BYTES_PER_TOKEN = 8


def build(job: ConfigJob, keys: Keys) -> Any:
    args = loading.load_arguments(job, transformers.TrainingArguments)
    loader = ModelLoader.for_script(job, keys, dtype=keys.dtype, attn_implementation=keys.attn_implementation)
    model_config = _model_config(loader, keys)
    masked = _is_masked(model_config, loader.where)
    tokenizer = loader.tokenizer(keys.tokenizer_name, use_fast=keys.use_fast_tokenizer)
    length = _length(keys, tokenizer, model_config, masked=masked)
    job.source.size = (job.source.rows or 0) * length * _MAX_BYTES_PER_TOKEN
    with args.main_process_first(desc="preparing the data"):
        raw = _load_splits(job, keys, masked=masked, evaluates=args.do_eval)
        rows = {split: _prepare(raw[split], split, job.config, keys, tokenizer, length, masked) for split in raw}

    collator = transformers.default_data_collator
    if masked and not job.collator:
        pad_to = loading.pad_multiple(job) if keys.line_by_line and not keys.pad_to_max_length else None
        where = job.config.where("tokenizer_name", "model_name_or_path")
        with as_bad_input("model", "cannot mask with this tokenizer", where):
            collator = transformers.DataCollatorForLanguageModeling(
                tokenizer, mlm_probability=keys.mlm_probability, pad_to_multiple_of=pad_to
            )

    job.unread += _unread(job.config, keys, masked=masked)
    transformers.set_seed(args.seed)
    auto = transformers.AutoModelForMaskedLM if masked else transformers.AutoModelForCausalLM
    compute_metrics = metrics.declare(job, args, "run_mlm.py" if masked else "run_clm.py", metrics.ACCURACY)
    model = loader.model(auto, model_config)
    trainer = loading.make_trainer(job, args, model, tokenizer, collator, rows, compute_metrics)
    trainer.preprocess_logits_for_metrics = _likeliest_tokens if compute_metrics else None
    return trainer


def _likeliest_tokens(logits: Any, labels: Any) -> Any:
    """The scripts keep only these to compute the accuracy."""
    return (logits[0] if isinstance(logits, tuple) else logits).argmax(-1)


def _model_config(loader: ModelLoader, keys: Keys) -> Any:
    if keys.config_name or keys.model_name_or_path:
        return loader.config(keys.config_name)
    with as_bad_input("model", f"cannot load the model {keys.model_type!r}", loader.where):
        model_config = transformers.AutoConfig.for_model(keys.model_type)
        if keys.config_overrides:
            model_config.update_from_string(keys.config_overrides)
        return model_config


def _is_masked(model_config: Any, where: str) -> bool:
    """`architectures` decides. If it names no language modeling head, the heads available for the model type decide."""
    heads = weightless.language_heads(model_config)
    if not heads:
        message = f"a {model_config.model_type} model has neither a causal nor a masked language modeling head"
        raise BadInput("model", message, where)
    named = [kind for kind, name in heads.items() if name in (model_config.architectures or ())] or list(heads)
    return named == ["masked"] if len(named) == 1 else not getattr(model_config, "is_decoder", False)


def _length(keys: Keys, tokenizer: Any, model_config: Any, *, masked: bool) -> int:
    """A length that the user gave is never clamped: one that is too long is a finding."""
    given = (keys.max_seq_length or keys.block_size) if masked else (keys.block_size or keys.max_seq_length)
    if given:
        return given
    longest = int(tokenizer.model_max_length)
    positions = max(getattr(model_config, "max_position_embeddings", None) or 0, 0) or _FALLBACK_LENGTH
    return min(longest, positions, _FALLBACK_LENGTH) if masked or longest > positions else longest


def _unread(config: Config, keys: Keys, *, masked: bool) -> list[str]:
    unused = dict.fromkeys(_CAUSAL_ONLY if masked else _MASKED_ONLY, f"the model is {'masked' if masked else 'causal'}")
    if keys.dataset_name:
        unused |= dict.fromkeys(("train_file", "validation_file"), "dataset_name is set")
    if keys.block_size and keys.max_seq_length:
        unused["block_size" if masked else "max_seq_length"] = f"{'max_seq_length' if masked else 'block_size'} is set"
    return [
        f"{config.where(key)}: {key!r} has no effect, as {why}" for key, why in unused.items() if key in config.entries
    ]


def _load_splits(job: ConfigJob, keys: Keys, *, masked: bool, evaluates: bool) -> dict[str, Any]:
    """The raw splits that the run reads. Where there is no `validation`, it is cut from `train`."""
    reporter, options = job.reporter, {"cache_dir": keys.cache_dir, "token": keys.token, "streaming": keys.streaming}
    files = local_files(keys.dataset_name, keys.files) if reporter else {}
    splits, stops = {}, []
    if keys.dataset_name:
        where = job.config.where("dataset_name")
        splits = loading.load_data(job, keys.dataset_name, files, where, name=keys.dataset_config_name, **options)
        loading.pick_split(splits, "train", "dataset_name", where, "Use a dataset that has this split")
    for split in ("train", "validation"):
        where = job.config.where("dataset_name", f"{split}_file")
        try:
            if file := keys.files.get(split):
                form, split_files = LOADERS[Path(file).suffix.lower()], {split: files.get(split, [])}
                extra = {"keep_linebreaks": keys.keep_linebreaks} if form == "text" and not masked else {}
                loaded = loading.load_data(job, form, split_files, where, data_files=file, **options, **extra)
                splits[split] = loaded["train"]
            if split in splits and (split == "train" or evaluates):
                with as_bad_input("data", f"cannot load the data {file or keys.dataset_name!r}", where):
                    inspect_loaded(reporter, splits[split], files, split, [("text",)], or_first=True)
        except Reported as reported:  # The other split's problems belong in the same report.
            stops.append(reported)
    if stops:
        raise stops[0]
    if "validation" not in splits:
        splits["train"], splits["validation"] = _hold_out(splits["train"], keys)
    return {split: splits[split] for split in (("train", "validation") if evaluates else ("train",))}


def _hold_out(rows: Any, keys: Keys) -> tuple[Any, Any]:
    share = keys.validation_split_percentage
    if keys.streaming:
        return (
            rows.filter(lambda _, index: index % 100 >= share, with_indices=True),
            rows.filter(lambda _, index: index % 100 < share, with_indices=True),
        )
    if len(rows) == 0:
        return rows, rows
    border = datasets.ReadInstruction("train", to=share, unit="%").to_absolute({"train": len(rows)})[0].to
    return rows.select(range(border, len(rows)) if border < len(rows) else []), rows.select(range(border))


def _prepare(raw: Any, split: str, config: Config, keys: Keys, tokenizer: Any, length: int, masked: bool) -> Any:
    """The rows that Trainer gets for one split."""
    where = config.where("dataset_name", f"{split}_file", "train_file")
    if not keys.streaming and len(raw) == 0:
        fix = "Add text, or change validation_split_percentage"
        raise EmptySplit(f"the {split} split has no rows", split, where, fix)
    options = {"batched": True} | ({} if keys.streaming else keys.map_options)
    with as_bad_input("data", f"cannot read the {split} split", where):
        columns = list(raw.column_names or next(iter(raw), {"text": ""}))
    column = "text" if "text" in columns else columns[0]
    by_line = masked and keys.line_by_line
    encode = partial(tokenizer, return_special_tokens_mask=True) if masked else tokenizer
    if by_line:
        padding = "max_length" if keys.pad_to_max_length else False
        encode = partial(encode, padding=padding, truncation=True, max_length=length)

    with as_bad_input("data", f"cannot tokenize the column {column!r} of the {split} split", where):
        tokenize = partial(_tokenize, encode=encode, column=column, drop_blank=by_line)
        rows = tokenized = raw.map(tokenize, remove_columns=columns, **options)
        if not by_line:
            rows = tokenized.map(partial(_blocks, length=length, with_labels=not masked), **options)
        is_empty = next(iter(rows), None) is None
    if is_empty and by_line:
        raise EmptySplit(f"every line of the {split} split is blank", split, where)
    if is_empty:
        tokens = sum(len(row["input_ids"]) for row in tokenized)
        fix = f"Add text, or lower {'max_seq_length' if masked else 'block_size'}"
        raise EmptySplit(
            f"the {split} split has only {tokens:,} tokens, and one block needs {length:,}", split, where, fix
        )
    return keys.first_rows(rows, split)


def _tokenize(batch: Columns, *, encode: Any, column: str, drop_blank: bool) -> Columns:
    texts = [text for text in loading.texts(batch, column) if text.strip() or not drop_blank]
    return dict(encode(texts)) if texts else {name: [] for name in encode([""])}


def _blocks(batch: Columns, *, length: int, with_labels: bool) -> Columns:
    """Join the rows, and cut them into equal blocks. The remainder is dropped."""
    blocks = {}
    for name in batch:
        joined = list(chain.from_iterable(batch[name]))
        blocks[name] = [joined[start : start + length] for start in range(0, len(joined) - length + 1, length)]
    return {**blocks, "labels": blocks["input_ids"]} if with_labels else blocks
