"""An operator's real output differs in rank or size from the one it declares.

Why: `torch.compile`, `torch.export` and sharding plans believe the declaration: a fake kernel, a contract's `output`,
a DTensor's global shape. With a wrong rank, a later slice or reduction takes the wrong axis, often without an error.
No eager run reads a fake kernel, so a wrong one is a warning. A wrong one in an installed library is a note, and only
if the model is compiled.

Example:
    @sharded_linear.register_fake
    def _(x, weight):                  # the real result is (devices, batch, out)
        return x.new_empty(x.shape[0], weight.shape[-2])

Fix:
    return x.new_empty(layout.linear_shape(x.shape, weight.shape, device_dims=1))

Quiet for: sizes that depend on the data and are declared so, with `torch.library.get_ctx().new_dynamic_size()`;
operators that declare nothing; a library's operators in an eager run; DTensor shards that are uneven in the way
`torch.chunk` makes them.
"""

from trainguard.checks.layout.facts.shapes import DeclaredShape, UncheckedOperator
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "error", "warning", "note")


def judge(output: DeclaredShape, setup: Setup) -> Findings:
    if output.of_library and not _compiles(setup):
        return
    declared, actual = tuple(output.declared), tuple(output.actual)
    if len(declared) != len(actual):
        detail = f"rank {len(declared)} is declared and the real rank is {len(actual)}"
    elif wrong := [axis for axis, size in enumerate(declared) if isinstance(size, int) and size != actual[axis]]:
        detail = f"dimension {wrong[0]} has size {actual[wrong[0]]}, not {declared[wrong[0]]}"
    else:
        return
    fix = "correct the declaration, or the code that makes the tensor, so that both give the same shape"
    if output.of_library:
        fix = "upgrade the library that declares it, or train without torch.compile"
    yield RULE.finding(
        "error" if output.used_by == "this run" else "note" if output.of_library else "warning",
        f"{output.operator} gives shape {actual}, but {output.declared_by} declares {declared}: {detail}",
        fix=fix,
        location=output.location,
        evidence={"operator": output.operator, "declared": list(declared), "actual": list(actual)},
    )


def judge_unchecked(operator: UncheckedOperator, setup: Setup) -> Findings:
    if not operator.of_library or _compiles(setup):
        yield RULE.skipped(f"{operator.operator}: {operator.reason}")


def _compiles(setup: Setup) -> bool:
    return setup.model.compiled or (setup.args is not None and setup.args.torch_compile)
