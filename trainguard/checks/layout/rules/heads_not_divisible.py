"""The query heads cannot be divided evenly among the KV heads, or the heads among the tensor-parallel ranks.

Why: each KV head serves a whole number of query heads, and each rank must hold whole heads. Otherwise the model builds
and loads, but the first forward pass fails in a `view` or a matrix product that mentions neither number. For a custom
module, which may handle an uneven split itself, this is only a warning. A head count is used only if the size of an
`nn.Linear` in the module confirms it, so a fused QKV projection is not compared with the tensor-parallel size.

Example:
    LlamaConfig(num_attention_heads=12, num_key_value_heads=3)     # with a tensor-parallel size of 2

Fix:
    LlamaConfig(num_attention_heads=12, num_key_value_heads=4)     # or a tensor-parallel size of 3

Quiet for: an explicit `head_dim`, with which the hidden size need not be divisible; projections whose output is
gathered or whose heads are replicated; FSDP shards.
"""

from dataclasses import asdict
from math import gcd

from trainguard.checks.layout.facts.heads import Heads
from trainguard.core.findings import Severity
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "error", "warning", otherwise="no module of the model declares attention heads")


def judge(heads: Heads, setup: Setup) -> Findings:
    counts = ("query", heads.query, heads.query_shards), ("KV", heads.key_value, heads.key_value_shards)
    if heads.width is not None and heads.width % heads.query:
        fault = f"A hidden size of {heads.width} cannot be split into {heads.query} heads"
        fix = f"Make the hidden size a multiple of {heads.query}, or set head_dim explicitly"
    elif heads.query % heads.key_value:
        fault = f"Wrong number of KV heads: {heads.query} query heads are not divisible by {heads.key_value} KV heads"
        fix = f"Set the number of KV heads (num_key_value_heads) to one of {_divisors(heads.query)}"
    elif uneven := [(kind, count, shards) for kind, count, shards in counts if count % shards]:
        kind, count, shards = uneven[0]
        fault = f"Wrong tensor-parallel size: {count} {kind} heads cannot be divided evenly among {shards} ranks"
        sizes = _divisors(gcd(heads.query, heads.key_value))
        fix = (
            f"Set the tensor-parallel size (tp_size) to one of {sizes}, or change tp_plan to gather the outputs of "
            "the query, key and value projections"
        )
    else:
        return
    severity: Severity = "error" if heads.library else "warning"
    yield RULE.finding(severity, f"{fault} in {heads.module}", fix=fix, location=heads.module, evidence=asdict(heads))


def _divisors(number: int) -> str:
    return ", ".join(str(divisor) for divisor in range(1, number + 1) if number % divisor == 0)
