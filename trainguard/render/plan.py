"""The plan of a job, in words and as JSON."""

from typing import Any

from trainguard.core.report_data import Plan
from trainguard.core.wording import in_bytes, in_round_bytes

_NO_GPU = (
    "no GPU found, so the check assumes that the job will run on one; "
    "`trainguard check --gpu-memory GIB ...` shows if it fits"
)


def _amount(number: int) -> str:
    unit, name = next(((10**power, name) for power, name in ((9, "B"), (6, "M")) if number >= 10**power), (1, ""))
    return f"{number / unit:,.1f}{name}" if name else f"{number:,}"


def plan_lines(plan: Plan | None) -> dict[str, str]:
    if plan is None:
        return {}
    share = plan.trainable_parameters / max(plan.parameters, 1)
    parts = [f"{_amount(plan.parameters)} parameters, {100 * share:.3g}% trainable"]
    parts += [f"{_amount(n)} {noun}{'s' * (n != 1)}" for n, noun in ((plan.steps, "step"), (plan.tokens, "token")) if n]
    if (memory := plan.memory) is None:
        return {"plan": "; ".join(parts)} | ({"memory": f"not counted: {plan.device}"} if plan.device else {})
    sizes = ", ".join(f"{name} {in_round_bytes(size)}" for name, size in memory.parts.items())
    text = f"about {in_round_bytes(memory.peak)} {plan.device}, with {memory.batch} (at the peak: {sizes})"
    if plan.uncounted:
        text += f"; not counted: {', '.join(plan.uncounted)}"
    if plan.device_bytes is None:
        text += f"; {_NO_GPU}" if plan.on_gpu else ""
    elif plan.fits:
        subject = "what is counted" if plan.uncounted else "training"
        text = f"{subject} fits in {in_bytes(plan.device_bytes)}: it needs {text}"
    elif memory.peak <= plan.device_bytes:
        text += f"; {'the GPU has' if plan.on_gpu else 'the limit is'} {in_bytes(plan.device_bytes)}"
    return {
        "plan": "; ".join(parts),
        "memory": text,
        **({"assumed": "; ".join(plan.assumed)} if plan.assumed else {}),
    }


def plan_json(plan: Plan) -> dict[str, Any]:
    counts = {name: getattr(plan, name) for name in ("parameters", "trainable_parameters", "steps", "tokens")}
    if (memory := plan.memory) is None:
        return counts | {"memory": None}
    sizes = {f"{name}_bytes": size for name, size in {"peak": memory.peak, **memory.parts}.items()}
    notes = {"device_bytes": plan.device_bytes, "not_counted": list(plan.uncounted), "assumed": list(plan.assumed)}
    return counts | {"memory": sizes | notes}
