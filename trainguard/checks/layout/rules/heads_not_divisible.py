"""Query heads, KV heads and the tensor-parallel size do not divide as the model needs.

Why: each KV head serves a whole number of query heads, and each rank must hold whole heads. Otherwise the model
builds and loads, and the first forward pass fails in a `view` or a matrix product that mentions neither number.
For a module of your own, which may make up for it, this is a warning.

Example:
    LlamaConfig(num_attention_heads=12, num_key_value_heads=3)     # with a tensor-parallel size of 2

Fix:
    LlamaConfig(num_attention_heads=12, num_key_value_heads=4)     # or a tensor-parallel size of 3

Quiet for: an explicit `head_dim`, with which the hidden size need not divide; projections whose output is gathered
again or whose heads are replicated; FSDP shards.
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
        fault = f"a width of {heads.width} cannot be split into {heads.query} heads"
        fix = f"make the width a multiple of {heads.query}, or size the projections from an explicit head_dim"
    elif heads.query % heads.key_value:
        fault = f"{heads.query} query heads cannot be shared equally among {heads.key_value} KV heads"
        fix = f"set the number of KV heads to one of {_divisors(heads.query)}"
    elif uneven := [(kind, count, shards) for kind, count, shards in counts if count % shards]:
        kind, count, shards = uneven[0]
        fault = f"{count} {kind} heads cannot be divided among {shards} tensor-parallel ranks without cutting a head"
        sizes = _divisors(gcd(heads.query, heads.key_value))
        fix = f"use a tensor-parallel size out of {sizes}, or gather this projection's output on every rank"
    else:
        return
    severity: Severity = "error" if heads.library else "warning"
    yield RULE.finding(severity, f"{heads.module}: {fault}", fix=fix, location=heads.module, evidence=asdict(heads))


def _divisors(number: int) -> str:
    return ", ".join(str(divisor) for divisor in range(1, number + 1) if number % divisor == 0)
