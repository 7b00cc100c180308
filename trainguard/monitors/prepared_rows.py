"""What can still be said about a TRL trainer's rows once it has prepared them."""

from trainguard.compat.trl_preparation import WATCHED, length_limit, prepares_rows
from trainguard.facts.data import ChatMismatch, Truncation
from trainguard.inspection.chat import read_mismatches
from trainguard.monitors.base import Monitor


class PreparedRows(Monitor):
    facts = (Truncation, ChatMismatch)

    def preflight(self) -> None:
        trainer = self.run.trainer
        if trainer is None or not prepares_rows(trainer) or trainer in WATCHED:
            return
        args, rows = trainer.args, trainer.train_dataset
        packing = getattr(args, "packing", False)
        if length_limit(args, packing) is not None:
            self.guard.skip("the trainer has already cut its rows; check its script or its config", Truncation)
        if packing:
            self.guard.skip("packed rows no longer have their messages; check the script or the config", ChatMismatch)
        elif self.guard.judge.wants(ChatMismatch) and (columns := getattr(rows, "column_names", None)):
            if getattr(args, "dataset_text_field", None) in columns:
                return  # The text may have been made from the messages, with no template.
            for mismatch in read_mismatches(
                rows, trainer.processing_class, getattr(trainer, "chat_template", None), None
            ):
                self.guard.feed(mismatch)
