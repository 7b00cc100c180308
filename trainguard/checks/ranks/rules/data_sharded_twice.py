"""A loader that is already split by rank is split again, so most rows are never seen.

Why: accelerate takes every loader that it prepares for the whole data, and keeps one part in N. If the rank had only
its own share to begin with, an epoch covers one row in N, and the loss looks normal. The first split is recognised in
a sampler with `num_replicas`, in a stream from `split_dataset_by_node`, and in a list, `Subset` or `datasets.Dataset`
whose first rows differ between ranks. A split inside your own `__iter__` or `__getitem__` is not.

Example:
    loader = accelerator.prepare(DataLoader(data, sampler=DistributedSampler(data)))

Fix:
    loader = accelerator.prepare(DataLoader(data, shuffle=True))
    Or keep your own split, and leave the loader unprepared.

Quiet for: loaders that accelerate leaves alone, and a single data-parallel rank.

Reports: https://github.com/huggingface/transformers/issues/34365, https://github.com/huggingface/accelerate/issues/3520
"""

from trainguard.checks.ranks.facts import DoubleSplit
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "warning")

_CAUSES = {
    "sampler": ("the sampler already gives each rank its share", "use a sampler that knows nothing of ranks"),
    "stream": ("the stream is already split by node", "drop split_dataset_by_node"),
    "rows": ("the ranks' data sets hold different rows", "give every rank the whole data set, in the same order"),
}


def judge(split: DoubleSplit, setup: Setup) -> Findings:
    cause, fix = _CAUSES[split.first]
    effect = (
        f"accelerate reads on rank 0 alone and divides that share among {split.ways} ranks: the rest is never seen"
        if split.dispatched
        else f"accelerate splits that {split.ways} ways again: an epoch skips {1 - 1 / split.ways:.0%} of each share"
    )
    yield RULE.warning(
        f"{cause}, and {effect}",
        fix=f"{fix} and let accelerate split it, or keep the loader out of accelerator.prepare",
        ranks=split.ranks,
        evidence={"first_split": split.first, "ways": split.ways, "dispatched": split.dispatched},
    )
