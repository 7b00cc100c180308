"""The sampler's log probabilities of the sampled tokens are far from the policy's.

Why: the loss assumes that the policy generated the completions. If vLLM or a `rollout_func` samples with other weights,
another prompt or another temperature, the gradient is biased, or the importance weights mask most of the batch.

The rule reports a mean difference of more than 0.2 nats per token in 2 generation batches in a row. If the difference
was below 0.1 in the first batch, it names stale weights as the cause. It is a note, because these limits have been
tested with a `rollout_func` only, and never with vLLM.

Example:
    trl vllm-serve --model Qwen/Qwen3-4B   # while the trainer has Qwen3-4B-Base

Fix: serve the policy's checkpoint with the same chat template and temperature, and send each update to the sampler.

Quiet for: smaller differences, such as those between inference and training kernels; a single batch; and a
`rollout_func` that returns zeros in place of log probabilities.
"""

from dataclasses import dataclass

from trainguard.checks.rewards.facts import SamplerGap
from trainguard.checks.rewards.rules._rollouts import REWARD_FUNCTIONS
from trainguard.core.rule import DONE, Findings, Rule, Setup

MAX_GAP, MIN_ROUNDS_ABOVE = 0.2, 2
MAX_FIRST_GAP_IF_STALE = 0.1


@dataclass
class GapHistory:
    first: float | None = None
    rounds_above: int = 0


RULE = Rule(
    __name__,
    __doc__,
    "note",
    state=GapHistory,
    needs=(REWARD_FUNCTIONS,),
    otherwise="no separate sampler returns log probabilities",
)


def judge(gap: SamplerGap, setup: Setup, history: GapHistory) -> Findings:
    history.first = gap.nats if history.first is None else history.first
    history.rounds_above = history.rounds_above + 1 if gap.nats > MAX_GAP else 0
    if history.rounds_above < MIN_ROUNDS_ABOVE:
        return
    conclusion = "Completions seem to be generated with another model, prompt or temperature than the policy's"
    fix = "Give vLLM or your rollout_func the same checkpoint, prompt ids and temperature as the policy"
    growth = ""
    if history.first < MAX_FIRST_GAP_IF_STALE:
        conclusion = "Completions seem to be generated with stale weights"
        growth = f", up from {history.first:.2g} in the first generation batch"
        fix = "Send the policy's weights to vLLM or your rollout_func after each update, with adapters merged"
    yield RULE.note(
        f"{conclusion}: the log probabilities from generation differ from the policy's by {gap.nats:.2g} nats per "
        f"token{growth}",
        fix=fix,
        evidence={"gap": gap.nats, "first_gap": history.first},
    )
    yield DONE
