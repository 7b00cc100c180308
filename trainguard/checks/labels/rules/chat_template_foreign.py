"""An instruction-tuned model is trained in another chat format than its own.

Why: the model has learnt where a turn begins and ends from its own markers, and whoever serves it will use those. In
another family's format the markers are ordinary pieces or untrained tokens, so the run spends its data on a new format,
and the result answers badly in the old one. The model's own format is read from its saved files. It counts as tuned if
it stops at the token with which that format ends an answer.

Example:
    model_name_or_path: Qwen/Qwen2.5-7B-Instruct
    template: llama3

Fix:
    template: qwen

Quiet for: a base model that is given its first template, plain text, prompts that end in no chat marker, and
conversations in the model's own format that quote another.
"""

from dataclasses import dataclass

from trainguard.core.facts.answers import ANSWER_MARKER, Document, Documents
from trainguard.core.remedies import OWN_TEMPLATE, remedy
from trainguard.core.rule import DONE, Findings, Rule, Setup

# So many tokens before an answer hold its marker, even one that is in pieces.
MARKER_TOKENS = 32
# Where the prompt is trained too, a marker may be part of the text, so it takes this many rows.
WHOLE_ROWS = 8
READ_ROWS, END_TOKENS = 32, 1024


@dataclass
class Tally:
    rows: int = 0
    marked: int = 0


RULE = Rule(__name__, __doc__, "warning", state=Tally)


def judge(documents: Documents, setup: Setup, tally: Tally) -> Findings:
    if not (own := setup.own_chat) or not (tokenizer := setup.tokenizer):
        yield RULE.not_applicable("the model is not known to be tuned on a chat template")
        return
    if tally.rows >= READ_ROWS:
        yield DONE
        return
    for document in documents.each:
        start = int(document.answer[0]) if len(document.answer) else 0
        is_masked = start > 1
        text = tokenizer.decode(document.ids[max(start - END_TOKENS, 0) : start + END_TOKENS])
        if "".join(own.split()) in "".join(text.split()):
            tally.rows = READ_ROWS
            return
        if is_masked:  # The marker may be the first thing that is trained.
            text = tokenizer.decode(document.ids[max(start - MARKER_TOKENS, 0) : start + 4])
        marker = ANSWER_MARKER.search(text)
        tally.rows, tally.marked = tally.rows + 1, tally.marked + bool(marker)
        if marker and (is_masked or tally.marked == tally.rows >= WHOLE_ROWS):
            yield from _report(marker[0].strip(), own, document, setup)
            tally.rows = READ_ROWS
            return


def _report(marker: str, own: str, document: Document, setup: Setup) -> Findings:
    token = marker.partition(">")[0] + ">"
    is_split = marker.startswith("<") and setup.tokenizer is not None and token not in setup.tokenizer.added.values()
    yield RULE.warning(
        f"the rows are in another chat template than the model was tuned on: their answers follow {marker!r}, and its "
        f"own follow {own!r}" + (f". {token!r} is no token of its tokenizer, and is split into pieces" * is_split),
        fix=remedy(setup, "own template", OWN_TEMPLATE),
        rows=document.rows,
        evidence={"marker": marker, "own_marker": own, "split": is_split},
    )
