"""What the start-up probes cost on a real model: `python -m benchmarks.probes [MODEL]`."""

import sys
import tempfile
import time

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from trainguard.engine.rule_set import RuleSet
from trainguard.findings import Skipped
from trainguard.inspection.batch import batch_facts
from trainguard.monitors.model_probes import Probing
from trainguard.runtime.trainer_parts import read_setup, rehearsal_for
from trainguard.settings import resolve

LEAKS = ["future-token-leak", "cross-row-leak", "packed-sample-leak", "padding-leak"]
AXES = ["reshape-mixes-axes", "noncontiguous-view"]


def main(name: str = "distilbert/distilgpt2") -> None:
    model = AutoModelForCausalLM.from_pretrained(name)
    ids = torch.randint(100, 1000, (8, 128))
    mask = (torch.arange(128) < torch.arange(128, 64, -8)[:, None]).long()
    batch = batch_facts({"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)})
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(model, TrainingArguments(folder, report_to="none"))
        print(f"{name} on {model.device}, {torch.get_num_threads()} thread(s)")
        for label, ignore in (("all probes, first run", []), ("leaks alone", AXES), ("axes alone", LEAKS)):
            probing = Probing(rehearsal_for(trainer), RuleSet(resolve(ignore=ignore), read_setup(trainer)))
            start, processor = time.perf_counter(), time.process_time()
            facts = list(probing.run(batch))
            seconds, processor = time.perf_counter() - start, time.process_time() - processor
            skipped = sum(isinstance(fact, Skipped) for fact in facts)
            outcome = f"{len(facts) - skipped} faults, {skipped} skipped"
            print(f"{label:22} {seconds:5.2f} s ({processor:.2f} s of processor time), {outcome}")


if __name__ == "__main__":
    main(*sys.argv[1:])
