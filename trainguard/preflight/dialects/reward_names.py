"""The reward functions that a GRPO or RLOO recipe names."""

import difflib
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from trainguard.checks.config.facts import WrongValue
from trainguard.checks.config.readers.keys import is_typo
from trainguard.engine.bad_input import cause
from trainguard.isolation.dry_run import Unavailable
from trainguard.preflight.dialects import ConfigJob
from trainguard.preflight.dialects.refusal import conflict, wrong_value

_KEY = "reward_funcs"
_NAMES = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward", "get_soft_overlong_punishment")


def registry() -> dict[str, Callable[..., Any]]:
    """A copy of the registry in TRL's scripts (0.24 to 1.x), which is local to their `main`."""
    from trl import rewards

    known = {name: getattr(rewards, name) for name in _NAMES if hasattr(rewards, name)}
    return known | {_NAMES[-1]: known[_NAMES[-1]](max_completion_len=1280, soft_punish_cache=256)}


def custom_reward_names(names: Any) -> list[str]:
    """The names that are not TRL rewards, typos of those, or import paths. Only a custom script knows them."""
    given = [name for name in names if isinstance(name, str)] if isinstance(names, list) else []
    return [name for name in given if "." not in name and not _nearest(name)]


def load_rewards(job: ConfigJob, script: Any) -> list[Any]:
    """In a check, a function that cannot be loaded gets a placeholder, so that the rest of the job is still built."""
    rewards = [script.reward_model_name_or_path] if script.reward_model_name_or_path else []
    if isinstance(name := job.config.value(_KEY), str):
        problem = f"{_KEY} must be a list: TRL would read a single name letter by letter"
        raise wrong_value(_KEY, job.config.where(_KEY), problem, f"Set {_KEY}: [{name[:100]}]")
    known = registry()
    rewards += [known.get(name) or _load(job, name) for name in script.reward_funcs or ()]
    if not rewards:
        fix = f"Set {_KEY} or reward_model_name_or_path"
        raise conflict(_KEY, job.config.where(_KEY), "The config has no reward function or reward model", fix)
    return rewards


def _nearest(name: str) -> str | None:
    return next(
        (known for known in difflib.get_close_matches(name[:100], _NAMES, 1) if is_typo(name[:100], known)), None
    )


def _load(job: ConfigJob, name: str) -> Any:
    module, _, attribute = name.rpartition(".")
    reason, fix = "TRL has no reward of that name", None
    if module:
        if str(Path.cwd()) not in sys.path:
            sys.path.insert(0, str(Path.cwd()))
        try:
            return getattr(import_module(module), attribute)
        except Exception as error:
            reason = f"it cannot be imported here ({cause(error)})"
            if _is_absent(error, module, attribute):
                fix = "Correct the import path, which is relative to the working directory"
    elif (nearest := _nearest(name)) and nearest != name:
        fix = f"Change it to {nearest}"
    else:
        reason = "only your custom script defines it; check the script with: trainguard check SCRIPT.py ARGS"
    problem = f"The reward {name[:100]!r} cannot be loaded: {reason}"
    if job.reporter is None:
        raise job.config.error(problem, _KEY)
    if fix:
        job.reporter.emit(WrongValue(_KEY, job.config.where(_KEY), problem, fix))

    def stand_in(**_: Any) -> NoReturn:
        raise Unavailable(reason)

    stand_in.__name__ = name
    return stand_in


def _is_absent(error: Exception, module: str, attribute: str) -> bool:
    """Otherwise the module exists, and lacks a dependency that the training machine may have."""
    if isinstance(error, ModuleNotFoundError):
        return f"{module}.".startswith(f"{error.name}.")
    return isinstance(error, SyntaxError) or (isinstance(error, AttributeError) and error.name == attribute)
