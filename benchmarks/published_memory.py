"""The count against peaks that PEFT has published: `python -m benchmarks.published_memory`. It needs no GPU.

They are from https://github.com/huggingface/peft, in `method_comparison/MetaMathQA/results/`: Llama 3.2 3B in bfloat16
on an NVIDIA L40S, in batches of 4 rows of at most 768 tokens, with torch's AdamW and no autocast. Each is the peak of
reserved memory over 5,000 steps and their evaluations, so it lies above the peak of allocated memory that is counted.
"""

import tempfile

import peft
import torch
import transformers as hf

from benchmarks.compare.tables import table
from benchmarks.memory import collate, counted, make_config, make_rows
from trainguard.compat.transformers_ import weightless

ATTENTION, MLP = ["q_proj", "v_proj"], ["gate_proj", "up_proj", "down_proj"]
PUBLISHED = {
    "full-finetuning, lr_0.00001": (37_241_225_216, None),
    "lora, rank32": (22_273_851_392, peft.LoraConfig(r=32, target_modules=ATTENTION)),
    "lora, rank32-dora": (24_553_455_616, peft.LoraConfig(r=32, target_modules=ATTENTION, use_dora=True)),
    "lora, rank10-target-mlp": (24_712_839_168, peft.LoraConfig(r=10, target_modules=MLP)),
    "ia3, default": (
        23_137_878_016,
        peft.IA3Config(target_modules=["k_proj", "v_proj", "down_proj"], feedforward_modules=["down_proj"]),
    ),
}


def main() -> None:
    lines = []
    for name, (published, adapter) in PUBLISHED.items():
        model = weightless.model(hf.AutoModelForCausalLM, make_config("llama 3B"), dtype=torch.bfloat16)
        model = peft.get_peft_model(model, adapter) if adapter else model
        with tempfile.TemporaryDirectory(prefix="trainguard-bench-") as folder:
            arguments = hf.TrainingArguments(
                folder, per_device_train_batch_size=4, optim="adamw_torch", report_to="none"
            )
            peak = counted(weightless.for_checking(hf.Trainer)(model, arguments, collate, make_rows(16, 768))).peak
        lines.append([name, f"{peak / 2**30:.1f}", f"{published / 2**30:.1f}", f"{peak / published - 1:+.0%}"])
    print(table(["Run", "Counted, GiB", "Published, GiB", "Difference"], lines))


if __name__ == "__main__":
    main()
