"""Finds what Trainer would reject in a recipe's DeepSpeed and FSDP settings, which the check itself turns off.

`total_num_steps` is compared only if `max_steps` or a launch config fixes the number of steps. What DeepSpeed's engine
itself rejects, such as an unknown key, is not checked.
"""

import difflib
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from trainguard.checks.config.facts import Conflict, Recipe, Sharding
from trainguard.core.findings import skip
from trainguard.engine.bad_input import cause
from trainguard.engine.reporter import Reporter

if TYPE_CHECKING:
    from trainguard.compat.transformers_.sharding import DeepSpeedComparison, Mismatch

# The libraries raise these for an invalid value, or for a name that is not among their choices.
_REFUSALS = (ValueError, KeyError)
# These may come from a malformed setting or from a change in the library, so they prove nothing.
_UNCLEAR = (TypeError, AttributeError)
_LAUNCH_CLASSES = "fsdp_config.fsdp_transformer_layer_cls_to_wrap"
_TOTAL_STEPS, _WARMUP_STEPS = "scheduler.params.total_num_steps", "scheduler.params.warmup_num_steps"
# With any of these, the number of steps does not follow from the rows and the processes alone.
_CHANGE_THE_STEPS = ("accelerator_config", "auto_find_batch_size", "parallelism_config")


def read_sharding(recipe: Recipe, reporter: Reporter) -> Sharding:
    try:
        return _sharding(recipe, reporter)
    except _UNCLEAR as error:
        reason = f"the sharding settings cannot be validated: {cause(error)}"
        skip(reporter.report, "config", reason, incomplete=reporter.wants(Conflict))
        return Sharding()


def _sharding(recipe: Recipe, reporter: Reporter) -> Sharding:
    launched = recipe.launch["distributed_type"]
    if recipe.deepspeed.values:
        return _deepspeed(recipe)
    if recipe.training["deepspeed"]:  # Its file is not on this machine.
        return Sharding("DeepSpeed")
    if launched == "DEEPSPEED":
        return Sharding("DeepSpeed", zero_stage=recipe.launch["deepspeed_config.zero_stage"])
    if recipe.training["fsdp"] or launched == "FSDP":
        return _fsdp(recipe, reporter)
    return Sharding()


def check_against_job(recipe: Recipe, model: Any, steps: int | None, reporter: Reporter) -> None:
    """Finds the errors that come only when training starts, as they depend on the model or the number of steps."""
    conflicts = list(_unknown_classes(recipe, model))
    if recipe.sharding.kind and recipe.deepspeed.values:
        conflicts += _deepspeed_schedule(recipe, model, steps, reporter)
    for conflict in conflicts:
        reporter.emit(conflict)


def _comparison(recipe: Recipe) -> "DeepSpeedComparison":
    from trainguard.compat.transformers_.sharding import DeepSpeedComparison

    config = {key: value for key, value in recipe.deepspeed.values.items() if "." not in key}
    return DeepSpeedComparison(config, recipe.training.values, recipe.processes or 1)


def _deepspeed(recipe: Recipe) -> Sharding:
    refusals, stage = [], None
    try:
        comparison = _comparison(recipe)
        for mismatch in comparison.before_the_model():
            if recipe.processes or mismatch.name != "train_batch_size":
                refusals.append(_mismatch(recipe, mismatch))
        stage = comparison.zero_stage()
    except _REFUSALS as error:
        has_zero = "zero_optimization" in recipe.deepspeed.values
        fix = "Correct the DeepSpeed config" if has_zero else 'Add "zero_optimization": {"stage": 0}, or a higher stage'
        refusals.append(_refused_deepspeed(recipe, error, fix))
    return Sharding("DeepSpeed", zero_stage=stage, refusals=tuple(refusals))


def _deepspeed_schedule(recipe: Recipe, model: Any, steps: int | None, reporter: Reporter) -> Iterator[Conflict]:
    given = recipe.training
    is_exact = given["max_steps"] > 0 or (
        steps is not None and recipe.processes and not any(given[key] for key in _CHANGE_THE_STEPS)
    )
    warms_up_by_share = given["warmup_steps"] < 1 and (given["warmup_steps"] or given["warmup_ratio"])
    unknown = [] if is_exact else [_TOTAL_STEPS, _WARMUP_STEPS] if warms_up_by_share else [_TOTAL_STEPS]
    for name in unknown:
        if recipe.deepspeed[name] not in (None, "auto"):
            reason = f"DeepSpeed's {name} was not compared, because the number of steps is unknown"
            skip(reporter.report, "config", f'{recipe.deepspeed.where(name)}: {reason}; "auto" is always correct')
    try:
        mismatches = _comparison(recipe).with_the_model(model, steps or 1)
    except _REFUSALS as error:
        if not recipe.sharding.refusals:
            yield _refused_deepspeed(recipe, error, "Correct the DeepSpeed config")
        return
    yield from (_mismatch(recipe, mismatch) for mismatch in mismatches if mismatch.name not in unknown)


def _mismatch(recipe: Recipe, mismatch: "Mismatch") -> Conflict:
    name, place = mismatch.name, recipe.training.where(*re.findall(r"\w+", mismatch.source))
    expected = f"{mismatch.source} is {mismatch.wanted}" + (f" ({place})" if place else "")
    problem = f"DeepSpeed and Trainer disagree: DeepSpeed's {name} is {recipe.deepspeed[name]!r:.80}, but {expected}"
    return Conflict(name, str(recipe.deepspeed.where(name)), problem, f'Set {name} to "auto" in the DeepSpeed config')


def _refused_deepspeed(recipe: Recipe, error: Exception, fix: str) -> Conflict:
    where = recipe.training.where("deepspeed") or recipe.launch.where("deepspeed_config.deepspeed_config_file")
    where = where or next(iter(recipe.deepspeed.places.values()))
    return Conflict("deepspeed", where, f"Trainer rejects this DeepSpeed config: {cause(error)}", fix)


def _fsdp(recipe: Recipe, reporter: Reporter) -> Sharding:
    from trainguard.compat.transformers_.sharding import FsdpSettings, fsdp_settings

    given, launch, settings = recipe.training, recipe.launch, FsdpSettings()
    if given["fsdp"]:
        where = str(given.where("fsdp_config", "fsdp"))
        try:
            settings = fsdp_settings(given["fsdp"], given["fsdp_config"])
        except OSError as error:  # The file may exist only on the cluster.
            skip(reporter.report, "config", f"{where}: cannot read {given['fsdp_config']}: {error.strerror}")
        except _REFUSALS as error:
            problem = f"Trainer rejects these FSDP settings: {cause(error)}"
            return Sharding("FSDP", refusals=(Conflict("fsdp", where, problem, "Correct fsdp or fsdp_config"),))

    state_dict, classes = settings.state_dict_type, settings.wrapped_classes
    if launch["distributed_type"] == "FSDP":
        default = "SHARDED_STATE_DICT" if launch["fsdp_config.fsdp_version"] == 2 else None
        state_dict = state_dict or launch["fsdp_config.fsdp_state_dict_type"] or default
        if not given["fsdp"] and launch["fsdp_config.fsdp_auto_wrap_policy"] == "TRANSFORMER_BASED_WRAP":
            classes = str(launch[_LAUNCH_CLASSES] or "")
    return Sharding(
        "FSDP",
        checkpoints_activations=settings.checkpoints_activations,
        saves_shards=str(state_dict).upper() == "SHARDED_STATE_DICT",
        wrapped_classes=tuple(filter(None, classes.split(","))),
    )


def _unknown_classes(recipe: Recipe, model: Any) -> Iterator[Conflict]:
    given = recipe.training
    if given["use_peft"] or given["use_liger_kernel"]:  # PEFT replaces the policy, and Liger the classes.
        return
    present = {type(module).__name__ for module in model.modules()}
    if absent := [name for name in recipe.sharding.wrapped_classes if name not in present]:
        where = given.where("fsdp_config", "fsdp") if given["fsdp"] else recipe.launch.where(_LAUNCH_CLASSES)
        layers = sorted(present.intersection(getattr(model, "_no_split_modules", None) or ()))
        meant = ",".join(layers or difflib.get_close_matches(absent[0], present, n=1, cutoff=0))
        problem = f"FSDP cannot wrap {absent[0]!r:.80}: {type(model).__name__} has no module of that class"
        key = "transformer_layer_cls_to_wrap"
        yield Conflict(key, str(where), problem, f"Set {key} to {meant}")
