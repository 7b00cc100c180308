"""Each rank of a launch checks its trainer, and rank 0 writes the report's plan into the folder that is given."""

import json
import sys
from pathlib import Path

import transformers as hf

import trainguard
from tests import kit
from trainguard.render.plan import plan_json

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    args = kit.arguments(folder / "run", use_cpu=False, bf16=True)
    model = hf.AutoModelForCausalLM.from_pretrained(folder / "base")
    report = trainguard.check(hf.Trainer(model, args, kit.collate, kit.rows(), processing_class=kit.tokenizer()))
    if args.process_index == 0:
        plan = report._data.plan
        (folder / "plan.json").write_text(json.dumps([report.verdict, repr(report), plan and plan_json(plan)]))
