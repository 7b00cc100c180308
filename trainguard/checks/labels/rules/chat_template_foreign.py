"""An instruction-tuned model is trained in a different chat format from the one it was tuned on.

Why: the model has learned its template's markers for the start and end of a turn, and they will be used when it is
served. Another family's markers are ordinary subwords or untrained tokens, so the run spends its data on learning a new
format, and the result answers badly in the original one. The original template is read from the model's saved files.
A model counts as instruction-tuned if it stops at the token with which that template ends an answer. The rule reads
up to 32 rows. One foreign marker in the 32 tokens before a masked prompt ends is enough. If the prompt is trained too,
the first 8 rows must all have one.

Example:
    model_name_or_path: Qwen/Qwen2.5-7B-Instruct
    template: llama3

Fix:
    template: qwen

Quiet for: a base model that is given its first template; plain text; prompts that end in no chat marker;
conversations in the model's format that quote another format.
"""

from dataclasses import dataclass

from trainguard.core.facts.answers import ANSWER_MARKER, Document, Documents
from trainguard.core.facts.setup import TokenizerFacts
from trainguard.core.findings import Finding
from trainguard.core.remedies import OWN_TEMPLATE, remedy
from trainguard.core.rule import DONE, Findings, Need, Rule, Setup

# This many tokens before an answer contain its marker, even if that is split into subwords.
MARKER_TOKENS = 32
# If the prompt is trained too, a marker may be part of the text, so more rows are needed.
MIN_UNMASKED_ROWS = 8
ROWS_TO_READ, SEARCHED_TOKENS = 32, 1024


@dataclass
class Tally:
    rows: int = 0
    marked: int = 0
    has_original_marker: bool = False


_IS_CHAT_MODEL = Need(
    lambda setup: setup.own_chat and setup.tokenizer and setup.model.causal,
    "the model is not known to be tuned on a chat template",
)

RULE = Rule(__name__, __doc__, "warning", state=Tally, needs=(_IS_CHAT_MODEL,))


def judge(documents: Documents, setup: Setup, tally: Tally) -> Findings:
    if tally.has_original_marker or tally.rows >= ROWS_TO_READ:
        yield DONE
        return
    original, tokenizer = setup.own_chat, setup.tokenizer
    assert original and tokenizer
    for document in documents.each:
        start = int(document.answer[0]) if len(document.answer) else 0
        is_masked = start > 1
        text = tokenizer.decode(document.ids[max(start - SEARCHED_TOKENS, 0) : start + SEARCHED_TOKENS])
        if "".join(original.split()) in "".join(text.split()):
            tally.has_original_marker = True
            return
        if is_masked:  # The marker may be the first thing that is trained.
            text = tokenizer.decode(document.ids[max(start - MARKER_TOKENS, 0) : start + 4])
        marker = ANSWER_MARKER.search(text)
        tally.rows, tally.marked = tally.rows + 1, tally.marked + bool(marker)
        if marker and (is_masked or tally.marked == tally.rows >= MIN_UNMASKED_ROWS):
            yield _wrong_template(marker[0].strip(), document, setup, tokenizer)
            yield DONE
            return


def _wrong_template(marker: str, document: Document, setup: Setup, tokenizer: TokenizerFacts) -> Finding:
    token = marker.partition(">")[0] + ">"
    is_split = marker.startswith("<") and token not in tokenizer.added.values()
    return RULE.warning(
        f"Wrong chat template: answers in the data follow {marker!r}, but the model was tuned on answers that follow "
        f"{setup.own_chat!r}" + (f". {token!r} is not in its vocabulary, and is split into subwords" * is_split),
        fix=remedy(setup, "own template", OWN_TEMPLATE),
        rows=document.rows,
        evidence={"marker": marker, "own_marker": setup.own_chat, "split": is_split},
    )
