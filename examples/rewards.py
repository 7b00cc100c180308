"""Reward functions for configs/smollm2-grpo-lora.yaml."""

from typing import Any


def brevity(completion_ids: list[list[int]], **columns: Any) -> list[float]:
    return [1 / len(ids) ** 0.5 for ids in completion_ids]


def mentions_the_sea(completions: list[list[dict[str, str]]], **columns: Any) -> list[float]:
    """Few completions earn this one."""
    return [float(any(word in turns[-1]["content"].lower() for word in ("sea", "ship"))) for turns in completions]
