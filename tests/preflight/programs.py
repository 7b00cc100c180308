"""The programs that `test_agreement.py` compares `check` with. Each takes a config's path, trains, and saves.

`trl_script` runs TRL's own scripts. Transformers' example scripts are in neither its wheel nor its source package, so
the others are stand-ins, written for this test: they take the steps of `run_clm.py`, `run_mlm.py`, `run_glue.py`,
`run_classification.py`, `run_summarization.py` and `run_translation.py` with the real parser, loader and Trainer, and
share no code with trainguard. Their metrics have the scripts' names and constant values.
"""

import os
import sys
from dataclasses import make_dataclass
from importlib import import_module
from itertools import chain
from pathlib import Path

import accelerate
import datasets
import transformers

from tests.distributed.launch import free_port

_COMMON = {"model_name_or_path": None, "train_file": None, "validation_file": None}
_CLASSIFYING = {"test_file": None, "max_seq_length": 128, "pad_to_max_length": True, "ignore_mismatched_sizes": False}
_GENERATING = {"test_file": None, "max_source_length": 1024, "max_target_length": 128}


def trl_script(name, config):
    script = import_module(f"trl.scripts.{name}")
    sys.argv = [name, "--config", config]
    script.main(*script.make_parser().parse_args_and_config())


def sft(config):
    trl_script("sft", config)


def dpo(config):
    trl_script("dpo", config)


def clm(config):
    keys, args = _parse(config, {"block_size": 1024})
    tokenizer, rows = _tokenizer(keys), _load(train=keys.train_file, validation=keys.validation_file)
    column = _text_column(rows)

    def blocks(batch):
        ids = list(chain.from_iterable(tokenizer(batch[column])["input_ids"]))
        cut = [ids[at : at + keys.block_size] for at in range(0, len(ids) - keys.block_size + 1, keys.block_size)]
        return {"input_ids": cut, "labels": cut}

    rows = rows.map(blocks, batched=True, remove_columns=rows["train"].column_names)
    model = transformers.AutoModelForCausalLM.from_pretrained(keys.model_name_or_path)
    _run(args, model, tokenizer, rows, transformers.default_data_collator, ["accuracy"] if args.do_eval else None)


def mlm(config):
    keys, args = _parse(config, {"max_seq_length": 512, "line_by_line": False, "mlm_probability": 0.15})
    assert keys.line_by_line, "the stand-in takes only line_by_line"
    tokenizer, rows = _tokenizer(keys), _load(train=keys.train_file, validation=keys.validation_file)
    column = _text_column(rows)
    rows = rows.map(lambda row: tokenizer(row[column], truncation=True, max_length=keys.max_seq_length))
    rows = rows.select_columns(["input_ids", "attention_mask"])
    model = transformers.AutoModelForMaskedLM.from_pretrained(keys.model_name_or_path)
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=keys.mlm_probability)
    _run(args, model, tokenizer, rows, collator, ["accuracy"] if args.do_eval else None)


def glue(config):
    keys, args = _parse(config, _CLASSIFYING)
    rows = _load_labelled(keys, args)
    columns = [name for name in rows["train"].column_names if name != "label"][:2]
    is_regression = rows["train"].features["label"].dtype.startswith("float")
    classes = None if is_regression else sorted(rows["train"].unique("label"))
    _classify(keys, args, rows, lambda row: [row[name] for name in columns], classes, "accuracy" if classes else "mse")


def classification(config):
    keys, args = _parse(config, _CLASSIFYING | {"text_column_names": "sentence", "metric_name": "accuracy"})
    rows = _load_labelled(keys, args)
    columns = keys.text_column_names.split(",")
    classes = sorted({label for split in rows.values() for label in split["label"]}, key=str)
    _classify(keys, args, rows, lambda row: [" ".join(row[name] for name in columns)], classes, keys.metric_name)


def summarization(config):
    keys, args = _parse(config, _GENERATING | {"text_column": None, "summary_column": None}, generates=True)
    rows = _load(train=keys.train_file, validation=keys.validation_file, test=keys.test_file)
    first, second = rows["train"].column_names[:2]
    source, target = keys.text_column or first, keys.summary_column or second
    rows = rows.filter(lambda row: bool(row[source] and row[target]))
    names = ["rouge1", "rouge2", "rougeL", "rougeLsum", "gen_len"]
    _generate(keys, args, rows, lambda row: (row[source], row[target]), names)


def translation(config):
    keys, args = _parse(config, _GENERATING | {"source_lang": None, "target_lang": None}, generates=True)
    rows = _load(train=keys.train_file, validation=keys.validation_file, test=keys.test_file)
    codes = [code.split("_")[0] for code in (keys.source_lang, keys.target_lang)]
    _generate(keys, args, rows, lambda row: [row["translation"][code] for code in codes], ["bleu", "gen_len"])


def clm_under_deepspeed(config):
    """As the one rank of a group on this machine's CPU, which accelerate would otherwise not count as distributed."""
    os.environ |= {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "RANK": "0", "LOCAL_RANK": "0"}
    os.environ |= {"WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    os.environ.pop("ACCELERATE_USE_CPU", None)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.PartialState._prepare_backend = lambda *_, **__: ("gloo", accelerate.DistributedType.MULTI_CPU)
    import_module("deepspeed").init_distributed("gloo")
    clm(config)


def clm_refused_under_fsdp(config):
    """accelerate drops the FSDP plugin where it finds no GPU. This keeps it, so that Trainer makes its tests on it."""
    build = accelerate.Accelerator.__init__

    def keeping_the_plugin(self, *args, **kwargs):
        build(self, *args, **kwargs)
        self.state.fsdp_plugin = kwargs["fsdp_plugin"]

    accelerate.Accelerator.__init__ = keeping_the_plugin
    clm(config)


def _parse(config, own, *, generates=False):
    fields = [(name, str if default is None else type(default), default) for name, default in (_COMMON | own).items()]
    arguments = transformers.Seq2SeqTrainingArguments if generates else transformers.TrainingArguments
    return transformers.HfArgumentParser((make_dataclass("Keys", fields), arguments)).parse_json_file(config)


def _tokenizer(keys):
    return transformers.AutoTokenizer.from_pretrained(keys.model_name_or_path)


def _load(**files):
    loader = Path(files["train"]).suffix.removeprefix(".")
    return datasets.load_dataset(loader, data_files={split: file for split, file in files.items() if file})


def _text_column(rows):
    columns = rows["train"].column_names
    return "text" if "text" in columns else columns[0]


def _load_labelled(keys, args):
    if args.do_predict != (keys.test_file is not None):
        raise ValueError("do_predict and test_file go together")
    return _load(train=keys.train_file, validation=keys.validation_file, test=keys.test_file)


def _classify(keys, args, rows, texts_of, classes, metric):
    tokenizer, ids = _tokenizer(keys), {label: at for at, label in enumerate(classes or ())}
    padding = "max_length" if keys.pad_to_max_length else False

    def encode(row):
        encoded = tokenizer(*texts_of(row), padding=padding, truncation=True, max_length=keys.max_seq_length)
        return {**encoded, "labels": ids[row["label"]] if classes else row["label"]}

    rows = rows.map(encode, remove_columns=rows["train"].column_names)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        keys.model_name_or_path, num_labels=len(ids) or 1, ignore_mismatched_sizes=keys.ignore_mismatched_sizes
    )
    _run(args, model, tokenizer, rows, None, [metric])


def _generate(keys, args, rows, pair_of, metrics):
    tokenizer = _tokenizer(keys)

    def encode(row):
        source, target = pair_of(row)
        labels = tokenizer(text_target=target, truncation=True, max_length=keys.max_target_length)["input_ids"]
        return {**tokenizer(source, truncation=True, max_length=keys.max_source_length), "labels": labels}

    rows = rows.map(encode, remove_columns=rows["train"].column_names)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(keys.model_name_or_path)
    collator = transformers.DataCollatorForSeq2Seq(tokenizer, model=model)
    metrics = metrics if args.predict_with_generate else None
    _run(args, model, tokenizer, rows, collator, metrics, transformers.Seq2SeqTrainer)


def _run(args, model, tokenizer, rows, collator, metrics, kind=transformers.Trainer):
    test_rows = rows["test"] if args.do_predict else None
    trainer = kind(
        model=model,
        args=args,
        train_dataset=rows["train"],
        eval_dataset=rows["validation"] if args.do_eval else None,
        processing_class=tokenizer,
        data_collator=collator,
        compute_metrics=metrics and (lambda predictions: dict.fromkeys(metrics, 0.5)),
    )
    trainer.train()
    trainer.save_model()
    if args.do_eval:
        trainer.evaluate()
    if args.do_predict:
        trainer.predict(test_rows)
