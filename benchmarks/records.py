"""What a record costs, and how far a correct reload is from it: `python -m benchmarks.records [MODEL...]`."""

import copy
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import peft
import torch
import transformers as hf

import trainguard
from trainguard.checks.saved.monitors.records import RecordMonitor
from trainguard.records.record import FINAL, FOLDER

ASSETS = Path(__file__).parents[1] / "examples/assets"
MODELS = {
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", hf.AutoModelForCausalLM),
    "distilgpt2": ("distilbert/distilgpt2", hf.AutoModelForCausalLM),
    "t5": ("google-t5/t5-small", hf.AutoModelForSeq2SeqLM),
    "bert": ("google-bert/bert-base-uncased", hf.AutoModelForSequenceClassification),
    "whisper": ("openai/whisper-tiny", hf.AutoModelForSpeechSeq2Seq),
    "vit": ("google/vit-base-patch16-224", hf.AutoModelForImageClassification),
}
HEADS = ["lm_head", "proj_out", "classifier"]
TARGETS = {"t5": ["q", "v"], "whisper": ["q_proj", "v_proj"], "vit": "all-linear"}


def rows(name: str, tokenizer: Any) -> list[dict[str, Any]]:
    if name == "vit":
        return [{"pixel_values": torch.rand(3, 224, 224), "labels": number} for number in range(2)]
    chats = [json.loads(line)["messages"] for line in (ASSETS / "keeper-chat.jsonl").read_text().splitlines()[:2]]
    texts = [" ".join(message["content"] for message in chat) for chat in chats]
    if name == "smollm2":
        texts = [tokenizer.apply_chat_template(chat, tokenize=False) for chat in chats]
    ids = [tokenizer(text)["input_ids"] for text in texts]
    if name == "whisper":
        return [{"input_features": torch.rand(80, 3000), "labels": row} for row in ids]
    return [{"input_ids": row, "labels": 1 if name == "bert" else row} for row in ids]


def measure(name: str, precision: str, folder: Path) -> None:
    """Two steps of LoRA, each with a checkpoint. The adapter and a merged copy are verified in float32."""
    source, auto = MODELS[name]
    hf.set_seed(0)
    options: dict[str, Any] = {"dtype": torch.bfloat16 if precision == "bfloat16" else torch.float32}
    if precision == "nf4":
        options["quantization_config"] = hf.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=HEADS
        )
    tokenizer = None if name == "vit" else hf.AutoTokenizer.from_pretrained(source)
    config = peft.LoraConfig(target_modules=TARGETS.get(name), task_type="SEQ_CLS" if name == "bert" else None)
    model = peft.get_peft_model(auto.from_pretrained(source, **options), config)
    data = rows(name, tokenizer)
    for row in data if precision == "bfloat16" else ():
        row |= {key: value.bfloat16() for key, value in row.items() if torch.is_tensor(value)}
    args = hf.TrainingArguments(
        str(folder),
        max_steps=2,
        save_steps=1,
        per_device_train_batch_size=1,
        learning_rate=1e-3,
        remove_unused_columns=False,
        report_to="none",
        disable_tqdm=True,
    )
    trainer = hf.Trainer(model, args, hf.default_data_collator, data, processing_class=tokenizer)
    trainer.remove_callback(hf.PrinterCallback)
    trainguard.attach(trainer, ignore=["layout", "run"], report_dir=folder / FOLDER)
    seconds, keep = [], RecordMonitor.saved

    def timed(*arguments: Any) -> None:
        began = time.perf_counter()
        keep(*arguments)
        seconds.append(time.perf_counter() - began)

    with mock.patch.object(RecordMonitor, "saved", timed):
        trainer.train()
    trainer.save_model()
    if precision == "nf4":
        model = peft.PeftModel.from_pretrained(auto.from_pretrained(source, dtype=torch.float32), folder)
    copy.deepcopy(model).merge_and_unload().save_pretrained(folder / "merged")
    size = (folder / FOLDER / FINAL).stat().st_size
    print(f"{name}, {precision}: {statistics.median(seconds):.2f} s (most {max(seconds):.2f}), {size / 1000:.0f} kB")
    for kind, report in (("adapter", trainguard.verify(folder)), ("merged", trainguard.verify(folder / "merged"))):
        found = [finding.message for finding in report.findings]
        print(f"    {kind}: {report.verdict}, {report._summary.get('outputs') or report.skipped}", *found, flush=True)


def main() -> None:
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    for name in sys.argv[1:] or MODELS:
        for precision in ("float32", "bfloat16", "nf4"):
            with tempfile.TemporaryDirectory() as folder:
                measure(name, precision, Path(folder))


if __name__ == "__main__":
    main()
