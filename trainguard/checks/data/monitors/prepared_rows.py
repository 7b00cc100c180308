"""Reads the rows that a TRL trainer has prepared: live, and in a check that has not observed the preparation."""

from dataclasses import replace
from typing import Any

from trainguard.checks.data.facts import ChatMismatch, DroppedContent, DroppedRows, Examples, Truncation
from trainguard.checks.data.readers.chat import read_mismatches, render
from trainguard.checks.data.readers.examples import read_examples
from trainguard.checks.monitor import Monitor
from trainguard.compat.datasets_ import is_arrow
from trainguard.compat.ownership import is_user_defined
from trainguard.compat.trl_preparation import WATCHED, WITH_PROMPTS, length_limit, prepares_rows, skips_preparation
from trainguard.compat.trl_rollouts import has_own_rollouts

LIVE_ROWS, CHECKED_ROWS = 256, 20_000
_TEMPLATE_FACTS = (ChatMismatch, DroppedContent)


class PreparationMonitor(Monitor):
    facts = (Truncation, DroppedRows, Examples, *_TEMPLATE_FACTS)

    def start(self) -> None:
        """Only stored rows are read, which runs none of the user's code."""
        if self.trainer is not None and _is_stored(self.trainer.train_dataset) and not self.setup.framework:
            self.preflight()

    def preflight(self) -> None:
        trainer = self.trainer
        if trainer is None or trainer in WATCHED or (rows := trainer.train_dataset) is None:
            return
        if self.setup.framework:
            self.skip("the framework formats and filters the rows itself", DroppedContent, DroppedRows)
        elif self.setup.generates and has_own_rollouts(trainer):
            self.skip("a rollout_func or an environment may format the prompts", *_TEMPLATE_FACTS)
        elif self.setup.generates:
            self._try_template(self._first(rows), ("prompt",))
        elif prepares_rows(trainer):
            self._read(rows, getattr(trainer.args, "packing", False))

    def _first(self, rows: Any) -> Any:
        max_rows = LIVE_ROWS if self.live else CHECKED_ROWS
        return rows.select(range(max_rows)) if is_arrow(rows) and len(rows) > max_rows else rows

    def _read(self, rows: Any, packing: bool) -> None:
        args, columns = self.trainer.args, getattr(rows, "column_names", None) or ()
        limit = length_limit(args, packing)
        if limit is not None and not self.live:
            self.skip("the trainer has already truncated its rows; check its script or its config", Truncation)
        if packing:
            self.skip("packed rows no longer contain their messages; check the script or the config", *_TEMPLATE_FACTS)
            return
        first = self._first(rows)
        if limit is not None and _is_stored(rows) and len(rows):
            self._measure(rows, first, limit)
        if (
            not columns
            or getattr(args, "dataset_text_field", None) in columns
            or not self._is_tokenized_by_trainer(first)
        ):
            return  # The text may have been built from the messages without a template.
        eos = self.setup.tokenizer.source.eos_token if self.setup.tokenizer else None
        if examples := read_examples(rows, args, eos, LIVE_ROWS if self.live else CHECKED_ROWS):
            WITH_PROMPTS[self.trainer] = examples.answer_column
            self.emit(examples, "train")
        self._try_template(first if self.live else rows)

    def _measure(self, rows: Any, first: Any, limit: int) -> None:
        from trainguard.checks.data.readers import tokenized_rows  # It needs Arrow, which only `datasets` brings.

        if not tokenized_rows.id_columns(rows.column_names):
            return
        args, tokenizer = self.trainer.args, self.setup.tokenizer
        dropped = tokenized_rows.read_dropped(rows, None, limit)
        facts: list[Truncation | DroppedRows] = [dropped]
        keeps_start = getattr(args, "truncation_mode", "keep_start") == "keep_start"
        if "input_ids" in rows.column_names and tokenizer and keeps_start:
            # Only then are all rows worth reading: they may prove the error that a check reports.
            if 2 * dropped.too_long > dropped.rows and not skips_preparation(args):
                facts.insert(0, tokenized_rows.read_truncation_with_dropped(rows, limit, tokenizer.stop_ids))
            else:
                facts.append(tokenized_rows.read_stored_truncation(first, limit, tokenizer.stop_ids))
        for fact in facts:
            self.emit(fact, "train")

    def _is_tokenized_by_trainer(self, rows: Any) -> bool:
        """False if the user has tokenized the rows, or a collator will. Their messages may then be unused."""
        row: dict[str, Any] = next(iter(rows), {})
        if "input_ids" not in row or (tokenizer := self.setup.tokenizer) is None:
            return not self.live or "label" in row or any(key.endswith("_ids") for key in row)
        if not isinstance(row.get("prompt", row.get("messages")), list):
            return "prompt" in row
        try:
            chat = row["prompt"] + row["completion"] if "prompt" in row else row["messages"]
            text = render(tokenizer.source, getattr(self.trainer, "chat_template", None), row, chat)
        except Exception:  # A template can raise anything.
            return False
        ids = list(row["input_ids"])
        return bool(tokenizer.source(text, add_special_tokens=False)["input_ids"][: len(ids)] == ids)

    def _try_template(self, rows: Any, *columns: tuple[str, ...]) -> None:
        if self.wants(*_TEMPLATE_FACTS) and hasattr(rows, "column_names"):
            template = getattr(self.trainer, "chat_template", None)
            for fact in read_mismatches(rows, self.trainer.processing_class, template, None, *columns):
                self.emit(replace(fact, stops=not self.live) if isinstance(fact, ChatMismatch) else fact, "train")
            self.reporter.checked(*_TEMPLATE_FACTS)


def _is_stored(rows: Any) -> bool:
    """Whether reading the rows runs no custom code. TRL 0.x sets a transform, which does not count."""
    return is_arrow(rows) and not any(map(is_user_defined, (rows, rows.format["format_kwargs"].get("transform"))))
