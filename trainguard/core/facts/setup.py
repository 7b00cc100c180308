"""What is known before the first batch. Every rule receives it, and it is itself the first fact of a run."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from trainguard.core.report_data import JobDescription


@dataclass(frozen=True)
class Table:
    """An embedding table."""

    path: str
    rows: int
    padding_index: int | None = None


@dataclass(frozen=True)
class ModelFacts:
    tokens: Table | None = None
    decoder_tokens: Table | None = None
    other_tables: tuple[Table, ...] = ()
    vocabulary: int | None = None
    """The outputs of the language-modelling head, if there is one."""
    classes: int | None = None
    """The outputs of a classification head, if there is one."""
    max_positions: int | None = None
    virtual_tokens: int = 0
    encoder_decoder: bool = False
    placeholder_ids: frozenset[int] = frozenset()
    """Ids that the config declares to stand for an image, a sound or the like."""
    causal: bool = False
    """A decoder alone that generates text."""
    bidirectional: bool = False
    """Known to let a token see later ones."""
    takes_mask: bool = False
    pad_id: int | None = None
    bos_id: int | None = None
    stop_ids: frozenset[int] = frozenset()
    generation_stops: frozenset[int] = frozenset()
    """Those of them at which `generate` will stop."""
    decoder_start: int | None = None
    """The token with which `generate` starts an encoder-decoder's answer."""
    trained_start: int | None = None
    """The token that the model puts before its labels."""
    problem_type: str | None = None
    """As the config gives it, for a classifier whose loss depends on it. Empty if the first labels will decide."""
    pools_by_pad: bool = False
    """Whether a classifier reads the last token that is not its config's pad token."""
    stock: bool = False
    """Whether `forward` is Transformers' own, or Liger's or Unsloth's, so that its conventions for a batch hold."""
    fuses_loss: bool = False
    """Whether it is Liger's or Unsloth's for a causal model, which shifts the labels and may never build the logits."""
    own_loss: bool = False
    """Whether the user has replaced the `loss_function` that it calls."""
    library: bool = False
    """Whether all its modules and hooks are the libraries' own too."""
    compiled: bool = False


@dataclass(frozen=True)
class TokenizerFacts:
    size: int
    """One more than the largest id."""
    pad_id: int | None
    bos_id: int | None
    stop_ids: frozenset[int]
    added: Mapping[int, str]
    placeholder_ids: frozenset[int]
    source: Any = field(repr=False)
    unknown_id: int | None = None
    cls_id: int | None = None

    def token(self, token_id: int) -> str | None:
        return self.source.convert_ids_to_tokens(int(token_id)) if 0 <= token_id < self.size else None

    def decode(self, ids: Iterable[int]) -> str:
        return str(self.source.decode([int(i) for i in ids if 0 <= i < self.size]))


@dataclass(frozen=True)
class Hyperparameters:
    rate: float | None = None
    """At its peak, for the largest group of parameters."""
    adam: bool = False
    epsilon: float = 0.0
    decay: float = 0.0
    half: tuple[str, ...] = ()
    """The float16 parameters that Adam updates as they are."""
    computes_in_half: bool = False
    steps: int | None = None
    warmup: int = 0
    clip: float | None = None
    smoothing: float = 0.0
    preference_beta: float | None = None
    adapter: bool = False
    lora_alpha: float | None = None
    dropout: tuple[float, str] = (0.0, "")
    """The highest rate, and its module."""
    shuffled: bool = False


@dataclass(frozen=True)
class Framework:
    name: str
    """As its dialect is called."""
    length_limit: int | None = None
    """How many tokens it leaves of a row."""

    @property
    def length_key(self) -> str:
        return {"axolotl": "sequence_len", "llamafactory": "cutoff_len", "swift": "max_length"}[self.name]


@dataclass(frozen=True)
class Setup:
    model: ModelFacts = ModelFacts()
    tokenizer: TokenizerFacts | None = None
    custom_loss: str | None = None
    """Where the user's own loss or training step is defined, if there is one."""
    custom_update: str | None = None
    """Where the user's code is defined that runs during a step, and may change the weights or the rate itself."""
    plain_loop: bool = False
    """Whether a hand-written loop has no accelerator, so that a fix must do without one."""
    fused_loss: bool = False
    """Whether the loss is TRL's own, which predicts the next token and may never build the logits."""
    generates: bool = False
    """Whether the loader gives prompts, from which the trainer generates what it trains on."""
    has_rewards: bool = False
    """Whether the trainer scores what it generates with reward functions."""
    label_smoothing: bool = False
    args: Any = field(default=None, repr=False)
    """The TrainingArguments, for users' own rules."""
    job: JobDescription = field(default_factory=JobDescription)
    hyperparameters: Hyperparameters = Hyperparameters()
    framework: Framework | None = None
    """The one that has built the trainer, in whose keys fixes are given."""
    own_chat: str | None = None
    """For an instruction-tuned model, what stands before an answer in the format that it was tuned on."""

    @property
    def library_pass(self) -> bool:
        """Whether only the libraries' code runs from the batch to the loss, so that it can be predicted."""
        return self.model.stock and self.model.library and self.custom_loss is None
