"""The sampler's log probabilities are far from the policy's, for the tokens that it has sampled.

Why: the loss assumes that the policy wrote its completions. If vLLM or a `rollout_func` samples from other weights,
another prompt or another temperature, the gradient is biased, or the importance weights mask most of the batch.

Example:
    trl vllm-serve --model Qwen/Qwen3-4B   # while the trainer has Qwen3-4B-Base

Fix: serve the policy's own checkpoint, template and temperature, and see that each update reaches the sampler.

Quiet for: the usual gap between inference and training kernels, which is a few hundredths of a nat a token; a single
round; and a `rollout_func` that returns zeros in place of log probabilities.
"""

from dataclasses import dataclass

from trainguard.checks.rewards.facts import SamplerGap
from trainguard.core.rule import DONE, Findings, Rule, Setup

FAR, ROUNDS = 0.2, 2


@dataclass
class Gaps:
    first: float | None = None
    far: int = 0


RULE = Rule(__name__, __doc__, "warning", state=Gaps)


def judge(gap: SamplerGap, setup: Setup, gaps: Gaps) -> Findings:
    gaps.first = gap.nats if gaps.first is None else gaps.first
    gaps.far = gaps.far + 1 if gap.nats > FAR else 0
    if gaps.far < ROUNDS:
        return
    cause = "as they did in the first round, so the sampler has another model, prompt or temperature"
    fix = "give the sampler the policy's checkpoint, its prompt ids and its temperature"
    if gaps.first < FAR / 2:
        cause = f"against {gaps.first:.2g} in the first round, so the sampler's weights are stale"
        fix = "send the policy's weights to the sampler before each round, with any adapter merged"
    yield RULE.warning(
        f"the sampler's log probabilities differ from the policy's by {gap.nats:.2g} nats a token, {cause}",
        fix=fix,
        evidence={"gap": gap.nats, "first_gap": gaps.first},
    )
    yield DONE
