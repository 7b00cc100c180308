"""A folder of tiny models and data files, and a way to check a config in it."""

import json
import shutil
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import transformers
from tokenizers import processors

from tests import kit
from trainguard import cli

_TEMPLATE = (
    "{% for m in messages %}{{ 'w5' if m.role == 'user' else 'w6' }} {{ m.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}w6 {% endif %}"
)
_MODELS = {
    "llama": ("llama", transformers.AutoModelForCausalLM),
    "gpt2": ("gpt2", transformers.AutoModelForCausalLM),
    "bert": ("bert", transformers.AutoModelForMaskedLM),
    "bert-two-classes": ("bert", transformers.AutoModelForSequenceClassification),
    "t5": ("t5", transformers.AutoModelForSeq2SeqLM),
}
# Copies of llama, with these settings added to one file.
_VARIANTS = {
    "llama-greedy-temperature": ("generation_config.json", {"temperature": 0.6}),
    "llama-other-end": ("generation_config.json", {"temperature": 0.6, "eos_token_id": kit.BOS}),
    "llama-sampling": ("generation_config.json", {"temperature": 0.6, "do_sample": True}),
    "llama-temperature-in-config": ("config.json", {"temperature": 0.6}),
}


def _turn(role, text):
    return [{"role": role, "content": text}]


_ROWS = {
    "text": lambda at, a, b: {"text": a},
    "two": lambda at, a, b: {"sentence": a, "label": ["no", "yes"][at % 2]},
    "three": lambda at, a, b: {"sentence": a, "label": ["no", "yes", "Yes"][at % 3]},
    "reviews": lambda at, a, b: {"review": a, "label": at % 2},
    "numbered": lambda at, a, b: {"id": at, "sentence": a, "label": at % 2},
    "scores": lambda at, a, b: {"first": a, "second": b, "label": at / 7},
    "summaries": lambda at, a, b: {"article": a, "summary": b},
    "gaps": lambda at, a, b: {"article": a, "summary": b if at % 4 else None},
    "translations": lambda at, a, b: {"translation": {"en": a, "ro": b}},
    "tagged": lambda at, a, b: {"tokens": a.split(), "ner_tags": [0] * len(a.split())},
    "chats": lambda at, a, b: {"messages": _turn("user", a) + _turn("assistant", b)},
    "answers": lambda at, a, b: {"prompt": a, "completion": f" {b}"},
    "questions": lambda at, a, b: {"question": a, "answer": b},
    "pairs": lambda at, a, b: {"prompt": a, "chosen": f" {b}", "rejected": " w7 w8"},
    "pairs-and-text": lambda at, a, b: {"prompt": a, "chosen": f" {b}", "rejected": " w7 w8", "text": a},
    "thumbs": lambda at, a, b: {"prompt": a, "completion": f" {b}", "label": bool(at % 2)},
    "prompts": lambda at, a, b: {"prompt": a},
}


def fill(folder):
    """Each kind of rows gets NAME.json and NAME-held.json."""
    for name, (kind, auto) in _MODELS.items():
        kit.model(kind, auto).save_pretrained(folder / name)
        tokenizer = kit.tokenizer(chat_template=_TEMPLATE)
        if kind != "llama":
            tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
                single="$A </s>", pair="$A </s> $B </s>", special_tokens=[("</s>", kit.EOS)]
            )
        tokenizer.save_pretrained(folder / name)
    for name, (file, settings) in _VARIANTS.items():
        path = Path(shutil.copytree(folder / "llama", folder / name), file)
        saved = json.loads(path.read_text())
        saved.pop("_from_model_config", None)
        (path.parent / "generation_config.json").unlink()
        path.write_text(json.dumps(saved | settings))
    kit.tokenizer(pad_token=None).save_pretrained(shutil.copytree(folder / "gpt2", folder / "gpt2-no-pad"))
    for name, row in _ROWS.items():
        for suffix, seed in (("", 0), ("-held", 2)):
            texts = enumerate(zip(kit.texts(12, seed=seed), kit.texts(12, seed=seed + 1), strict=True))
            lines = [json.dumps(row(at, a, b)) + "\n" for at, (a, b) in texts]
            (folder / f"{name}{suffix}.json").write_text("".join(lines))
    (folder / "broken.json").write_text('{"text": "w5"}\n{"text": "w6"\n')


def files(model, rows, **keys):
    """A config for one of Transformers' scripts."""
    return {"model_name_or_path": model, "train_file": f"{rows}.json", "validation_file": f"{rows}-held.json"} | keys


def mixture(rows, model="llama", **keys):
    """A recipe for TRL."""
    return {"model_name_or_path": model, "datasets": [{"path": "json", "data_files": f"{rows}.json"}]} | keys


def check(config, *options, name="job.json"):
    """The JSON report on the config, which is written to the working directory with one key a line."""
    Path(name).write_text(config if isinstance(config, str) else json.dumps(config, indent=0))
    with redirect_stdout(StringIO()) as out:
        status = cli.run(["check", "--format", "json", *options, name])
    report = json.loads(out.getvalue())
    assert status == ("pass", "fail", "incomplete").index(report["verdict"])
    return report


def found(report, *severities):
    return [finding["rule"] for finding in report["findings"] if finding["severity"] in severities]
