"""Recognises the configs of programs that have no dialect, and says how each can be checked."""

import re
from collections.abc import Set
from dataclasses import dataclass

from trainguard.checks.config.readers.launch import RECIPE_KEYS, is_deepspeed, is_launch
from trainguard.checks.config.readers.read import Config
from trainguard.engine.bad_input import BadInput
from trainguard.render.text import command_line


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


@dataclass(frozen=True)
class Program:
    title: str
    command: str
    """What follows `trainguard check`. `{}` stands for the config."""
    markers: frozenset[str]
    """Keys that no dialect has."""

    def refusal(self, config: Config, basis: str) -> BadInput:
        command = self.command.format(command_line(config.path))
        return config.error(
            f"unsupported config: this looks like {self.title}, because of {basis}. "
            f"Check it with: trainguard check {command} (or pass --dialect, if this guess is wrong)"
        )


DISTILLATION = Program(
    "a TRL distillation config",
    "-m trl.scripts.distillation --config {}",
    names("teacher_model_name_or_path teacher_model_init_kwargs lmbda"),
)
NER = Program(
    "a config for Transformers' token classification script (run_ner.py)",
    "SCRIPT.py {}",
    names("label_all_tokens return_entity_level_metrics"),
)
QUESTION_ANSWERING = Program(
    "a config for Transformers' question answering script (run_qa.py)",
    "SCRIPT.py {}",
    names("doc_stride n_best_size max_answer_length version_2_with_negative null_score_diff_threshold"),
)
OTHER_SCRIPT = Program(
    "a config for another training script",
    "SCRIPT.py {}",
    names("image_column_name audio_column_name plm_probability max_span_length fim_rate cpo_alpha simpo_gamma"),
)
BY_COLUMN = {
    **dict.fromkeys(("ner_tags", "pos_tags"), NER),
    "answers": QUESTION_ANSWERING,
    **dict.fromkeys(("image", "img", "audio"), OTHER_SCRIPT),
}
_MODEL = names("architectures transformers_version vocab_size hidden_size")


def refuse_other_files(config: Config) -> None:
    """Raises `BadInput` for the file of a launcher or of a model."""
    keys, path = config.entries.keys(), command_line(config.path)
    if is_launch(config) or is_deepspeed(config):
        kind = "an accelerate launch" if is_launch(config) else "a DeepSpeed"
        advice = f"Check both together with: trainguard check --accelerate-config {path} CONFIG"
        raise config.error(f"this is {kind} config, not a training config. {advice}")
    if keys & _MODEL and not keys & RECIPE_KEYS:
        advice = f"Refer to its folder in a training config: model_name_or_path: {config.path.parent}"
        raise config.error(f"this is a model's config, not a training config. {advice}")


def refuse_other_trainers(config: Config, keys: Set[str], against: Set[str]) -> None:
    """Raises `BadInput` for a config of another trainer or script of Transformers or TRL.

    `against` holds the config's keys that those do not have. One stray key does not outweigh them.
    """
    if (task := config.value("task_name")) in ("ner", "pos", "chunk") and not against:
        raise NER.refusal(config, f"task_name: {task}")
    if command_in_comments(config) == "distillation" and not against:
        raise DISTILLATION.refusal(config, "`trl distillation` in its comment")
    for program in (DISTILLATION, NER, QUESTION_ANSWERING, OTHER_SCRIPT):
        if (found := keys & program.markers) and (len(found) >= 2 or not against):
            raise program.refusal(config, _the_keys(found))


def command_in_comments(config: Config) -> str | None:
    """The TRL command that the comments mention, if they mention only one."""
    commands = set(re.findall(r"#.*\btrl (\w+)", config.text))
    return commands.pop() if len(commands) == 1 else None


def _the_keys(keys: Set[str]) -> str:
    return f"the key{'s' if len(keys) > 1 else ''} {', '.join(sorted(keys)[:3])}"
