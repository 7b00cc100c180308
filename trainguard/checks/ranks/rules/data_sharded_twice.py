"""A data loader that is already split by rank is split again, so most rows are never trained on.

Why: Accelerate assumes that a loader it prepares has the whole dataset, and gives each of N ranks one part. If the rank
had only its share to begin with, an epoch covers one row in N, and the loss looks normal. The rule recognizes the first
split in a sampler with `num_replicas`, in a stream from `split_dataset_by_node`, and in a list, `Subset` or
`datasets.Dataset` whose first 4 rows differ between ranks. A split inside a custom `__iter__` or `__getitem__` cannot
be seen, and the rule is then listed as skipped.

Example:
    loader = accelerator.prepare(DataLoader(data, sampler=DistributedSampler(data)))

Fix:
    loader = accelerator.prepare(DataLoader(data, shuffle=True))
    Or keep your split, and do not prepare the loader.

Quiet for: loaders that Accelerate does not split, and a single data-parallel rank.

Reports: https://github.com/huggingface/transformers/issues/34365, https://github.com/huggingface/accelerate/issues/3520
"""

from trainguard.checks.ranks.facts import DoubleSplit
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "warning")

_CAUSES = {
    "sampler": ("the sampler already gives each rank its share", "Remove the DistributedSampler"),
    "stream": ("the stream is already split by node", "Remove split_dataset_by_node"),
    "rows": ("each rank's dataset already has different rows", "Give every rank the whole dataset in the same order"),
}


def judge(split: DoubleSplit, setup: Setup) -> Findings:
    cause, fix = _CAUSES[split.first]
    effect = (
        f"Accelerate loads only rank 0's share and divides it among {split.ways} ranks, so the rest is skipped"
        if split.dispatched
        else f"Accelerate splits that {split.ways} ways again, so an epoch skips {1 - 1 / split.ways:.0%} of the rows"
    )
    yield RULE.warning(
        f"The data is split across ranks twice: {cause}, and {effect}",
        fix=f"{fix} and let Accelerate split the data, or do not pass the loader to accelerator.prepare",
        ranks=split.ranks,
        evidence={"first_split": split.first, "ways": split.ways, "dispatched": split.dispatched},
    )
