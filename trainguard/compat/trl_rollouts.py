"""The private parts of TRL's trainers that generate their own batches (GRPO, RLOO), in TRL 0.24 to 1.x.

Goes when TRL tells callbacks of its rollouts.
"""

import asyncio
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from traceback import walk_tb
from typing import Any, NoReturn

import torch

from trainguard.compat.hook_lookup import declared
from trainguard.compat.models import without_adapters
from trainguard.compat.ownership import user_method
from trainguard.compat.patcher import Patcher

ROUND, GENERATION, REWARDS = "_generate_and_score_completions", "_generate", "_calculate_rewards"
LOG_PROBABILITIES = "_get_per_token_logps_and_entropies"
_OF_THE_LOSS = (ROUND, "training_step", "compute_loss", "_compute_loss", "get_batch_loss_metrics", "store_metrics")
Rows = Sequence[Mapping[str, Any]]
Around = Callable[..., Any]


def generates(trainer: Any) -> bool:
    """Also if a method has been renamed, so that the trainer's lists of rows are not judged as batches of tokens."""
    return (hasattr(trainer, ROUND) and hasattr(trainer, GENERATION)) or declared(trainer, ROUND) is not None


def has_rewards(trainer: Any) -> bool:
    return all(getattr(trainer, name, None) is not None for name in (ROUND, REWARDS, "reward_func_names"))


def needs_prompt_column(trainer: Any) -> bool:
    """An environment may supply the prompts, and a subclass may make them."""
    is_stock = not user_method(trainer, ROUND, "_prepare_inputs", "training_step")
    return is_stock and getattr(trainer, "environment_factories", None) is None


def has_own_rollouts(trainer: Any) -> bool:
    """Then the user's code may format the prompts, or add to them."""
    return any(getattr(trainer, name, None) is not None for name in ("rollout_func", "environment_factories"))


def completion_limit(trainer: Any) -> int | None:
    given = getattr(trainer.args, "generation_kwargs", None) or {}
    return given.get("max_new_tokens") or given.get("max_tokens") or getattr(trainer, "max_completion_length", None)


def uses_of_a_row(args: Any) -> int:
    """How often each row is in a batch during one epoch. `args` is the trainer's."""
    return int((getattr(args, "num_generations", None) or 1) * (getattr(args, "num_iterations", None) or 1))


def wrap_generation(trainer: Any, patcher: Patcher, around: Callable[..., Any]) -> None:
    patcher.wrap(trainer, GENERATION, around)


def wrap_log_probabilities(trainer: Any, patcher: Patcher, around: Callable[..., Any]) -> None:
    if hasattr(trainer, LOG_PROBABILITIES):  # A distillation trainer has no such method.
        patcher.wrap(trainer, LOG_PROBABILITIES, around)


def before_generating(trainer: Any, patcher: Patcher, tell: Callable[[list[list[int]]], None]) -> None:
    """`tell` gets the ids of the prompts of each turn."""

    def with_lists(original: Callable[..., Any], prompt_ids: Any, *args: Any, **kwargs: Any) -> Any:
        tell(prompt_ids)
        return original(prompt_ids, *args, **kwargs)

    def with_tensor(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if isinstance(ids := kwargs.get("input_ids"), torch.Tensor):
            tell(ids.tolist())
        return original(*args, **kwargs)

    if hasattr(trainer, "_tokenize_prompts"):
        patcher.wrap(trainer, "_generate_single_turn", with_lists)
    else:
        patcher.wrap(trainer.model, "generate", with_tensor)


def wrap_scoring(trainer: Any, patcher: Patcher, *, rewards: Around, whole_round: Around) -> None:
    """`rewards` goes around the call of all reward functions, and `whole_round` around generation and scoring."""
    patcher.wrap(trainer, REWARDS, rewards)
    patcher.wrap(trainer, ROUND, whole_round)


def wrap_sampling(
    trainer: Any, patcher: Patcher, *, generate: Around, prepare_inputs: Around, log_probabilities: Around
) -> None:
    """The sampler's log probabilities are in the result of `prepare_inputs`, the policy's in `log_probabilities`."""
    patcher.wrap(trainer, GENERATION, generate)
    patcher.wrap(trainer, "_prepare_inputs", prepare_inputs)
    patcher.wrap(trainer, LOG_PROBABILITIES, log_probabilities)


def prompt_ids(trainer: Any, rows: Rows) -> list[list[int]]:
    """As the policy gets them, less the tokens that images become."""
    prompts = [row["prompt"] for row in rows]
    if hasattr(trainer, "_tokenize_prompts"):
        with Patcher() as patcher:
            names = [row.get("environment") if vars(trainer).get("_multi_environment") else None for row in rows]
            patcher.set(trainer, "_batch_environments", names)
            return list(trainer._tokenize_prompts(prompts)[0])
    from trl.data_utils import maybe_apply_chat_template

    tokenizer, limit = trainer.processing_class, getattr(trainer, "max_prompt_length", None)
    texts = [maybe_apply_chat_template({"prompt": prompt}, tokenizer)["prompt"] for prompt in prompts]
    return list(tokenizer(text=texts, max_length=limit, truncation=True, add_special_tokens=False)["input_ids"])


def latest_metric(trainer: Any, name: str) -> float | None:
    """Of training, pooled over the ranks. The trainer forgets it when it next logs."""
    values = _training_metrics(trainer).get(name)
    return float(values[-1]) if values else None


def must_log(trainer: Any, name: str) -> bool:
    """Whether the code that logs this key is TRL's own, and has run."""
    if name.startswith("completions/"):  # An override that calls TRL's method leaves the others.
        has_others = any(key.startswith("completions/") for key in _training_metrics(trainer))
        return has_others or not user_method(trainer, ROUND, GENERATION)
    return not (user_method(trainer, *_OF_THE_LOSS) or getattr(trainer.args, "use_liger_kernel", False))


def _training_metrics(trainer: Any) -> Mapping[str, Sequence[Any]]:
    metrics = vars(trainer).get("_metrics") or vars(trainer).get("_stored_metrics") or {}
    return metrics.get("train", {})


def pooled(trainer: Any, name: str, own: Sequence[Any], first: int, count: int) -> Sequence[Any]:
    """The round's `prompt`s or `completion`s on all ranks, which the trainer has gathered for its own logs."""
    if len(own) == count:
        return own
    logged = vars(trainer).get("_logs", {}).get(name, ())
    return list(logged) if len(logged) == count else [*[None] * first, *own, *[None] * (count - first - len(own))]


def failing_call(error: BaseException) -> tuple[int, Rows, Sequence[Any]] | None:
    """If a reward function has caused the exception: its index, the rows and the completions.

    This reads the traceback, which costs a healthy run nothing. Wrappers in `reward_funcs` would see less: TRL rejects
    a bad result after the function has returned, tokenizes for a reward model before it calls it, and passes the
    columns mixed with arguments of its own.
    """
    found, inside = None, False
    for frame, _ in walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").startswith("trl."):
            names = frame.f_locals
            if frame.f_code.co_name == REWARDS and "i" in names:
                found, inside = (names["i"], names["inputs"], names["completions"]), True
            elif inside and found and frame.f_code.co_name == "_invoke_async":
                found = names[frame.f_code.co_varnames[0]], *found[1:]  # `index`, or `i` from TRL 1.21.
            elif inside and frame.f_code.co_name == "gather":
                return None
    return found


def longest_inputs(trainer: Any, prompt_length: int, rows: int) -> dict[str, Any]:
    """What the loss gets if each completion runs to the limit."""
    prompts, completions = (
        torch.ones(rows, size, dtype=torch.long) for size in (prompt_length, completion_limit(trainer) or 1)
    )
    return {
        **dict.fromkeys(("prompt_ids", "prompt_mask"), prompts),
        **dict.fromkeys(("completion_ids", "completion_mask"), completions),
        **dict.fromkeys(("advantages", "old_logps"), torch.ones(rows)),
        "ref_per_token_logps": completions.float(),
        "num_items_in_batch": completions.sum(),
    }


def has_chunked_loss(trainer: Any) -> bool:
    """TRL 1.x gives the model a forward pass that never builds all logits."""
    forward = vars(without_adapters(trainer.model)).get("forward")
    return getattr(getattr(forward, "__code__", None), "co_name", "") == "_fused_forward"


def store_reference(trainer: Any, inputs: dict[str, Any]) -> None:
    """For a dry run: makes a batch of DPO or KTO look as it does under `precompute_ref_log_probs`."""
    trainer.precompute_ref_logps = trainer.precompute_ref_log_probs = True
    rows = len(next(iter(inputs.values()))) // (2 if "input_ids" in inputs and "label" not in inputs else 1)
    names = ("ref_logps", "ref_KL_logps") if "label" in inputs else ("ref_chosen_logps", "ref_rejected_logps")
    inputs |= dict.fromkeys(names, torch.zeros(rows))


class _AtRewards(BaseException):
    """Ends a made-up round, past any `except Exception` in it."""


def made_up_round(trainer: Any, rows: Rows, completion: list[int]) -> tuple[Any, ...]:
    """For a dry run: the arguments with which rewards are calculated, had the policy written this for each row."""

    def generate(inputs: Any = None, *args: Any, **kwargs: Any) -> torch.Tensor:
        input_ids = kwargs.get("input_ids", inputs)
        return torch.cat([input_ids, torch.tensor([completion] * len(input_ids))], 1)

    def log_probabilities(model: Any, ids: Any, mask: Any, kept: int, *args: Any, **kwargs: Any) -> Iterator[Any]:
        return iter([torch.zeros(len(ids), kept)] * (3 if hasattr(trainer, "aux_loss_enabled") else 2))

    def stop(*args: Any) -> NoReturn:
        raise _AtRewards(*args)

    with Patcher() as patcher:
        for name in ("use_vllm", "use_transformers_paged", "use_transformers_continuous_batching"):
            patcher.set(trainer, name, False)
        for name, value in (("generation_config", None), ("generation_kwargs", {})):
            patcher.set(trainer, name, getattr(trainer, name, value))
        patcher.set(trainer.model, "generate", generate)
        patcher.set(trainer, LOG_PROBABILITIES, log_probabilities)
        patcher.set(trainer, REWARDS, stop)
        try:
            getattr(trainer, ROUND)([dict(row) for row in rows])
        except _AtRewards as reached:
            return reached.args
    raise LookupError("the trainer computes its rewards with custom code")


def keep_one_reward(trainer: Any, place: int) -> None:
    """For a dry run: the trainer is left with one of its functions."""
    for name in ("reward_funcs", "reward_func_names", "reward_processing_classes"):
        setattr(trainer, name, [getattr(trainer, name)[place]])
    if hasattr(trainer, "async_loop"):  # Its thread has stayed in the parent.
        trainer.async_loop = asyncio.new_event_loop()
        threading.Thread(target=trainer.async_loop.run_forever, daemon=True).start()
