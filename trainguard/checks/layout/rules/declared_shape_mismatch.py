"""An operator's output has a different shape than the one it declares.

Why: `torch.compile`, `torch.export` and sharding plans rely on the declared shape, which comes from a fake kernel, a
contract's `output`, or a DTensor's global shape. If the number of dimensions is wrong, a later slice or reduction uses
the wrong axis, often without an error. A wrong contract or DTensor is an error. A wrong fake kernel is a warning, as an
eager run does not use it. If it is in an installed library it is a note, and only for a compiled model. Operators and
DTensors are checked in the forward pass of the first batch, and of any batch with a new layout.

Example:
    @sharded_linear.register_fake
    def _(x, weight):                  # the real result is (devices, batch, out)
        return x.new_empty(x.shape[0], weight.shape[-2])

Fix:
    return x.new_empty(layout.linear_shape(x.shape, weight.shape, device_dims=1))

Quiet for: data-dependent sizes that are declared with `torch.library.get_ctx().new_dynamic_size()`; operators that
declare no shape; a library's operators in an eager run; DTensor shards that are uneven in the way of `torch.chunk`.
Each rank checks only its local shard, so uneven shards that are given to `from_local` without `shape=` are missed.
"""

from trainguard.checks.layout.facts.shapes import DeclaredShape, UncheckedOperator
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "error", "warning", "note")


def judge(output: DeclaredShape, setup: Setup) -> Findings:
    if output.of_library and not _compiles(setup):
        return
    declared, actual = tuple(output.declared), tuple(output.actual)
    if len(declared) != len(actual):
        detail = f"it has {len(actual)} dimension{'' if len(actual) == 1 else 's'}, not {len(declared)}"
    elif wrong := [axis for axis, size in enumerate(declared) if isinstance(size, int) and size != actual[axis]]:
        detail = f"dimension {wrong[0]} has size {actual[wrong[0]]}, not {declared[wrong[0]]}"
    else:
        return
    fix = "Correct the declared shape, or the code that creates the tensor, so that the two match"
    if output.of_library:
        fix = "Upgrade the library that defines the operator, or train without torch.compile"
    yield RULE.finding(
        "error" if output.used_by == "this run" else "note" if output.of_library else "warning",
        f"Wrong declared shape: {output.operator} gives {actual}, but {output.declared_by} declares {declared} "
        f"({detail})",
        fix=fix,
        location=output.location,
        evidence={"operator": output.operator, "declared": list(declared), "actual": list(actual)},
    )


def judge_unchecked(operator: UncheckedOperator, setup: Setup) -> Findings:
    if not operator.of_library or _compiles(setup):
        yield RULE.skipped(f"{operator.operator}: {operator.reason}")


def _compiles(setup: Setup) -> bool:
    return setup.model.compiled or (setup.args is not None and setup.args.torch_compile)
