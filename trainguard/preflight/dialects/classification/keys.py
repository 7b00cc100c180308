"""The scripts' own keys."""

from dataclasses import dataclass

from trainguard.preflight.dialects.paired.keys import PairedKeys


@dataclass(frozen=True)
class ClassificationKeys(PairedKeys):
    task_name: str | None = None
    max_seq_length: int = 128
    pad_to_max_length: bool = True
    ignore_mismatched_sizes: bool = False

    do_regression: bool | None = None
    text_column_names: str | None = None
    text_column_delimiter: str = " "
    label_column_name: str | None = None
    train_split_name: str | None = None
    validation_split_name: str | None = None
    test_split_name: str | None = None
    remove_splits: str | None = None
    remove_columns: str | None = None
    shuffle_train_dataset: bool = False
    shuffle_seed: int = 42
    metric_name: str | None = None

    @property
    def names_its_columns(self) -> bool:
        """`run_classification.py` joins the named columns into one text. `run_glue.py` finds a pair by itself."""
        return bool(self.text_column_names or self.label_column_name or self.remove_columns)


GLUE = "nyu-mll/glue"
GLUE_COLUMNS = {
    **dict.fromkeys(("cola", "sst2"), ("sentence",)),
    **dict.fromkeys(("mrpc", "rte", "stsb", "wnli"), ("sentence1", "sentence2")),
    "mnli": ("premise", "hypothesis"),
    "qnli": ("question", "sentence"),
    "qqp": ("question1", "question2"),
}
