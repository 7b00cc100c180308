"""Reads the rows of a TRL trainer once it has prepared them: live, and in a check that has not seen it do so."""

from dataclasses import replace
from typing import Any

from trainguard.checks.data.facts import ChatMismatch, DroppedContent, DroppedRows, Examples, Truncation
from trainguard.checks.data.readers.chat import read_mismatches, render
from trainguard.checks.data.readers.examples import read_examples
from trainguard.checks.monitor import Monitor
from trainguard.compat.datasets_ import is_arrow
from trainguard.compat.ownership import is_user_defined
from trainguard.compat.trl_preparation import WATCHED, WITH_PROMPTS, length_limit, prepares_rows
from trainguard.compat.trl_rollouts import has_own_rollouts

LIVE_ROWS, CHECKED_ROWS = 256, 20_000
_OF_TEMPLATE = (ChatMismatch, DroppedContent)


class PreparationMonitor(Monitor):
    facts = (Truncation, DroppedRows, Examples, *_OF_TEMPLATE)

    def start(self) -> None:
        """Only stored rows are read, which runs none of the user's code."""
        if self.trainer is not None and _is_stored(self.trainer.train_dataset) and not self.setup.framework:
            self.preflight()

    def preflight(self) -> None:
        trainer, reporter = self.trainer, self.reporter
        reporter.not_applicable("the trainer cuts no row", Truncation)
        reporter.not_applicable("the trainer drops no row", DroppedRows)
        reporter.not_applicable("the trainer applies no chat template", *_OF_TEMPLATE)
        if trainer is None or trainer in WATCHED or (rows := trainer.train_dataset) is None:
            return
        if self.setup.framework:
            self.skip("the framework formats and filters the rows in its own way", DroppedContent, DroppedRows)
        elif self.setup.generates and has_own_rollouts(trainer):
            self.skip("your own code may format the prompts", *_OF_TEMPLATE)
        elif self.setup.generates:
            self._try_template(self._first(rows), ("prompt",))
        elif prepares_rows(trainer):
            self._read(rows, getattr(trainer.args, "packing", False))

    def _first(self, rows: Any) -> Any:
        most = LIVE_ROWS if self.live else CHECKED_ROWS
        return rows.select(range(most)) if is_arrow(rows) and len(rows) > most else rows

    def _read(self, rows: Any, packing: bool) -> None:
        args, columns = self.trainer.args, getattr(rows, "column_names", None) or ()
        limit = length_limit(args, packing)
        if limit is not None and not self.live:
            self.skip("the trainer has already cut its rows; check its script or its config", Truncation)
        if packing:
            self.skip("packed rows no longer have their messages; check the script or the config", *_OF_TEMPLATE)
            return
        first = self._first(rows)
        if limit is not None and _is_stored(rows) and len(rows):
            self._measure(rows, first, limit)
        if not columns or getattr(args, "dataset_text_field", None) in columns or not self._has_own_tokens(first):
            return  # The text may have been made from the messages, with no template.
        eos = self.setup.tokenizer.source.eos_token if self.setup.tokenizer else None
        if examples := read_examples(rows, args, eos, LIVE_ROWS if self.live else CHECKED_ROWS):
            WITH_PROMPTS.add(self.trainer)
            self.emit(examples, "train")
        self._try_template(first if self.live else rows)

    def _measure(self, rows: Any, first: Any, limit: int) -> None:
        from trainguard.checks.data.readers import tokenized_rows  # It needs Arrow, which only `datasets` brings.

        if tokenized_rows.id_columns(rows.column_names):
            self.emit(tokenized_rows.read_dropped(rows, None, limit), "train")
        keeps_start = getattr(self.trainer.args, "truncation_mode", "keep_start") == "keep_start"
        if "input_ids" in rows.column_names and self.setup.tokenizer and keeps_start:
            self.emit(tokenized_rows.read_stored_truncation(first, limit, self.setup.tokenizer.stop_ids), "train")

    def _has_own_tokens(self, rows: Any) -> bool:
        """False where the user has tokenized them, or a collator will. The messages beside them may be left over."""
        row: dict[str, Any] = next(iter(rows), {})
        if "input_ids" not in row or (tokenizer := self.setup.tokenizer) is None:
            return not self.live or "label" in row or any(key.endswith("_ids") for key in row)
        if not isinstance(row.get("prompt", row.get("messages")), list):
            return "prompt" in row
        try:
            chat = row["prompt"] + row["completion"] if "prompt" in row else row["messages"]
            text = render(tokenizer.source, getattr(self.trainer, "chat_template", None), row, chat)
        except Exception:  # A template may refuse any conversation.
            return False
        ids = list(row["input_ids"])
        return bool(tokenizer.source(text, add_special_tokens=False)["input_ids"][: len(ids)] == ids)

    def _try_template(self, rows: Any, *columns: tuple[str, ...]) -> None:
        if self.wants(*_OF_TEMPLATE) and hasattr(rows, "column_names"):
            template = getattr(self.trainer, "chat_template", None)
            for fact in read_mismatches(rows, self.trainer.processing_class, template, None, *columns):
                self.emit(replace(fact, stops=not self.live) if isinstance(fact, ChatMismatch) else fact, "train")
            self.reporter.checked(*_OF_TEMPLATE)


def _is_stored(rows: Any) -> bool:
    """TRL 0.x puts a transform of its own on them."""
    return is_arrow(rows) and not any(map(is_user_defined, (rows, rows.format["format_kwargs"].get("transform"))))
