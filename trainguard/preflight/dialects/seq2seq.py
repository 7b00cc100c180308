"""Prepares the job as `run_summarization.py` and `run_translation.py` do."""

from functools import partial
from typing import Any

import numpy as np
import transformers

from trainguard.checks.config.readers.read import Config
from trainguard.checks.data.facts import Truncation
from trainguard.core.facts.batch import IGNORE
from trainguard.engine.bad_input import as_bad_input
from trainguard.preflight.dialects import ConfigJob, loading, metrics
from trainguard.preflight.dialects.keys import Seq2SeqKeys
from trainguard.preflight.dialects.labelled import LabelledSplits
from trainguard.preflight.dialects.loading import Columns, ModelLoader, texts
from trainguard.preflight.dialects.refusal import conflict

_MEASURED_ROWS = 2000
# The summarization script knows these datasets, whose first two columns are not the text and its summary.
_KNOWN_COLUMNS = {
    "amazon_reviews_multi": ("review_body", "review_title"),
    "psc": ("extract_text", "summary_text"),
    "samsum": ("dialogue", "summary"),
    "thaisum": ("body", "summary"),
    "xglue": ("news_body", "news_title"),
}


def build(job: ConfigJob, keys: Seq2SeqKeys) -> Any:
    args = loading.load_arguments(job, transformers.Seq2SeqTrainingArguments)
    args.generation_max_length = args.generation_max_length or keys.val_max_target_length or keys.max_target_length
    args.generation_num_beams = keys.num_beams
    loader = ModelLoader.for_script(job, keys)
    model_config = loader.config(keys.config_name)
    tokenizer = loader.tokenizer(keys.tokenizer_name, use_fast=keys.use_fast_tokenizer)
    transformers.set_seed(args.seed)
    model = loader.model(transformers.AutoModelForSeq2SeqLM, model_config)
    with as_bad_input("model", "cannot fit the model to this job", loader.where):
        _fit(model, tokenizer, keys, job.config)

    splits = LabelledSplits(job, keys, args, test_file=keys.test_file)
    splits.choose()
    columns = _columns(keys, splits.raw["train"].column_names)
    if keys.source_lang:
        splits.require(columns)
        _require_languages(splits, keys, job.config)
    elif columns[0] == "translation" and not keys.text_column:
        problem = "The languages are missing: the dataset has translations, but the config has no source_lang"
        raise conflict("source_lang", splits.where("train"), problem, "Set source_lang and target_lang")
    else:
        splits.require(columns, "text_column and summary_column", drops_none=True)
    encode = partial(_encode, keys=keys, tokenizer=tokenizer, columns=columns)
    lengths = {"train": keys.max_target_length, "validation": keys.val_max_target_length or keys.max_target_length}
    rows = {split: splits.mapped(split, partial(encode, target_length=lengths[split])) for split in splits.for_trainer}

    _report_cut_targets(job, splits, encode, keys.max_target_length)

    if keys.source_lang and keys.pad_to_max_length:
        collator = transformers.default_data_collator
    else:
        padding = IGNORE if keys.ignore_pad_token_for_loss else tokenizer.pad_token_id
        collator = transformers.DataCollatorForSeq2Seq(
            tokenizer, model=model, label_pad_token_id=padding, pad_to_multiple_of=loading.pad_multiple(job)
        )
    script = ("run_translation.py", metrics.BLEU) if keys.source_lang else ("run_summarization.py", metrics.ROUGE)
    return loading.make_trainer(job, args, model, tokenizer, collator, rows, metrics.declare(job, args, *script))


def _report_cut_targets(job: ConfigJob, splits: LabelledSplits, encode: Any, limit: int) -> None:
    sample = splits.raw["train"][:: len(splits.raw["train"]) // _MEASURED_ROWS + 1]
    lengths = np.array([len(row) for row in encode(sample, target_length=None)["labels"]])
    if len(lengths) and job.reporter is not None:
        cut, enough = int((lengths > limit).sum()), int(np.quantile(lengths, 0.99, method="inverted_cdf"))
        job.reporter.emit(Truncation(len(lengths), limit, cut, cut, 0, enough, (), "max_target_length"), "train")


def _fit(model: Any, tokenizer: Any, keys: Seq2SeqKeys, config: Config) -> None:
    if len(tokenizer) > model.get_input_embeddings().weight.shape[0]:
        model.resize_token_embeddings(len(tokenizer), mean_resizing=model.device.type != "meta")
    target = keys.target_lang or keys.lang
    if target and hasattr(tokenizer, "src_lang"):
        tokenizer.src_lang, tokenizer.tgt_lang = keys.source_lang or target, target
        if getattr(model.config, "decoder_start_token_id", None) is None:
            model.config.decoder_start_token_id = tokenizer.convert_tokens_to_ids(target)
    if getattr(model.config, "decoder_start_token_id", None) is None:
        raise ValueError("its config has no decoder_start_token_id")
    positions = getattr(model.config, "max_position_embeddings", keys.max_source_length)
    if not keys.source_lang and positions < keys.max_source_length:
        too_long = (
            f"max_source_length is too long: it is {keys.max_source_length}, but the model has {positions} positions"
        )
        where, fix = config.where("max_source_length"), f"Set max_source_length: {positions}"
        if keys.resize_position_embeddings is False:
            raise conflict("max_source_length", where, too_long, fix)
        try:
            model.resize_position_embeddings(keys.max_source_length)
        except NotImplementedError:
            raise conflict("max_source_length", where, f"{too_long}, which it cannot extend", fix) from None


def _require_languages(splits: LabelledSplits, keys: Seq2SeqKeys, config: Config) -> None:
    rows = splits.raw["train"]
    first = rows[0]["translation"] if len(rows) else None
    if not isinstance(first, dict):
        return
    for key in ("source_lang", "target_lang"):
        if (code := getattr(keys, key).partition("_")[0]) not in first:
            problem = f"Unknown language {code!r} in {key}: the dataset has {', '.join(first)}"
            raise conflict(key, config.where(key), problem, f"Set {key} to one of the dataset's languages")


def _columns(keys: Seq2SeqKeys, present: list[str]) -> tuple[str, ...]:
    if keys.source_lang:
        return ("translation",)
    source, target = _KNOWN_COLUMNS.get(keys.dataset_name or "") or [*present, "summary", "summary"][:2]
    return keys.text_column or source, keys.summary_column or target


def _encode(
    batch: Columns, *, keys: Seq2SeqKeys, tokenizer: Any, columns: tuple[str, ...], target_length: int | None
) -> Columns:
    if keys.source_lang and keys.target_lang:
        columns = tuple(code.partition("_")[0] for code in (keys.source_lang, keys.target_lang))
        batch = {code: [(row or {}).get(code) for row in batch["translation"]] for code in columns}
    else:
        whole = [at for at, pair in enumerate(zip(*(batch[name] for name in columns), strict=True)) if all(pair)]
        batch = {name: [batch[name][at] for at in whole] for name in columns}
    sources, targets = (texts(batch, name) for name in columns)
    if not sources:
        return {name: [] for name in (*tokenizer([""]), "labels")}
    options = {"padding": "max_length" if keys.pad_to_max_length else False, "truncation": True}
    prefix = keys.source_prefix or ""
    encoded = tokenizer([prefix + text for text in sources], max_length=keys.max_source_length, **options)
    labels = tokenizer(text_target=targets, **{"max_length": target_length, **options} if target_length else {})[
        "input_ids"
    ]
    if keys.pad_to_max_length and keys.ignore_pad_token_for_loss:
        labels = [[IGNORE if token == tokenizer.pad_token_id else token for token in row] for row in labels]
    return {**encoded, "labels": labels}
