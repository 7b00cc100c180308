"""The rules that read a batch's tokens and targets, on hand-built facts: each message, and each threshold."""

from dataclasses import replace

import numpy as np
import pytest

from tests.checks.judging import assert_quiet, found, judge
from tests.checks.labels.handmade import BOS, EOS, PAD, TRANSCRIPT, batch, causal, encode, job, masked, padded, seq2seq
from trainguard.checks.data.facts import LabelColumn
from trainguard.checks.labels.facts import Alignment, AllDataSeen, DecoderInputs, NoTargetYet
from trainguard.core.facts.answers import Document, Documents
from trainguard.core.facts.supervision import Supervision

JOB = job()
CUSTOM_LOSS = job(custom_loss="train.py:41")
QUESTION = masked("What is the capital of France?")
SHORT, LONG = "The cat sat. </s>", "The dog barked at the door all night. </s>"


def message(rule, *facts, setup=JOB):
    return found(rule, *facts, setup=setup).message


def quiet(rule, *facts, setup=JOB):
    assert_quiet(rule, *facts, setup=setup)


def reason(rule, *facts, setup=JOB):
    (entry,) = [entry for entry in judge(rule, *facts, setup=setup).not_applicable if entry.rule == rule]
    return entry.reason


class TestStopTokenNotTrained:
    RULE = "stop-token-not-trained"
    MASKED, LONGER, CUT = f"{QUESTION} It is Paris. ~</s>", f"{QUESTION} The capital is Paris. ~</s>", "It is not over"

    def test_a_masked_stop_token(self):
        finding = found(self.RULE, causal([self.MASKED, self.LONGER]), setup=JOB)
        assert finding.message.startswith("The model is not trained to stop: the label of the stop token '</s>'")
        assert finding.fix.startswith("Keep the label") and finding.rows == (0, 1)

    def test_a_stop_token_that_is_masked_as_padding(self):
        finding = found(self.RULE, causal([self.MASKED, self.LONGER], pad=EOS), setup=job(pad=EOS))
        assert "is always -100, because it is also the pad token" in finding.message
        assert finding.fix.startswith("Use a pad token other than the stop token")

    def test_rows_of_different_lengths_need_two_and_half(self):
        quiet(self.RULE, causal([self.MASKED, self.CUT]))
        assert "sample of 4 rows, 2 end" in message(self.RULE, causal([self.MASKED] * 2 + [self.CUT] * 2))
        quiet(self.RULE, causal([self.MASKED] * 2 + [self.CUT] * 3))

    def test_rows_of_equal_length_need_three_and_nine_tenths(self):
        ended, chunk = "It is over ~</s>", self.CUT
        quiet(self.RULE, causal([ended] * 2, mask=None))
        assert "sample of 3 rows, 3 end" in message(self.RULE, causal([ended] * 3, mask=None))
        assert "sample of 10 rows, 9 end" in message(self.RULE, causal([ended] * 9 + [chunk], mask=None))
        quiet(self.RULE, causal([ended] * 8 + [chunk] * 2, mask=None))

    def test_answers_without_a_stop_token(self):
        short, longest = f"{QUESTION} It is Paris.", f"{QUESTION} The capital of France is Paris."
        assert "is not trained to stop: in a sample of 3 answers, none" in message(
            self.RULE, causal([short, short, longest])
        )
        quiet(self.RULE, causal([short, longest, longest]))
        assert "in a sample of 32 answers, none" in message(self.RULE, causal([longest] * 32))
        quiet(self.RULE, causal([longest] * 31))
        quiet(self.RULE, causal([f"{QUESTION} Paris."] * 32))

    @pytest.mark.parametrize("rows", [causal, seq2seq])
    def test_complete_texts_without_a_stop_token(self, rows):
        short, longest = "The cat sat.", "The dog barked all night."
        assert "is not trained to stop: in a sample of 33 texts, none" in message(
            self.RULE, rows([short] * 32 + [longest])
        )
        quiet(self.RULE, rows([short] * 31 + [longest]))
        assert "in a sample of 64 texts, none" in message(self.RULE, rows([short] * 32 + [longest] * 32))
        quiet(self.RULE, rows([short] * 32 + [longest] * 33))

    @pytest.mark.parametrize(
        ("alike", "others", "fires"), [(32, 0, True), (31, 0, False), (35, 5, True), (34, 6, False)]
    )
    def test_texts_of_equal_length_that_end_alike(self, alike, others, fires):
        texts = [f"Order {i} has shipped." for i in range(alike)] + [f"The total is {i}" for i in range(others)]
        report = judge(self.RULE, causal(texts), setup=JOB)
        assert (len(report.findings), report.checked) == (fires, [self.RULE])

    def test_a_stop_token_that_generation_ignores(self):
        setup = job(model={"generation_stops": frozenset({EOS})})
        finding = found(self.RULE, causal([f"{QUESTION} Paris. <|im_end|>"]), setup=setup)
        assert finding.message.startswith("Generation will not stop where the model ends its answer")
        assert finding.fix == "Set model.generation_config.eos_token_id = [2, 5]"
        quiet(self.RULE, causal([SHORT]), setup=setup)

    def test_one_trained_stop_token_is_enough(self):
        quiet(self.RULE, causal([SHORT]), causal([self.MASKED, self.LONGER]))

    def test_a_shard_without_a_stop_token_is_skipped(self):
        (skipped,) = judge(self.RULE, causal([self.CUT], cut=True), setup=JOB).skipped
        assert "split across ranks" in skipped.reason


class TestNothingSupervised:
    RULE = "nothing-supervised"

    def test_the_first_rows(self):
        assert message(self.RULE, causal([QUESTION] * 4)).startswith("Rows have no target, so nothing is learned")
        quiet(self.RULE, causal([QUESTION] * 3))

    def test_it_warns_once(self):
        assert found(self.RULE, causal([QUESTION] * 4), causal([QUESTION] * 4), setup=JOB).count == 1

    def test_a_share_of_the_rows(self):
        assert "12 of the first 100 rows" in message(self.RULE, causal([QUESTION] * 12 + [SHORT] * 88))
        quiet(self.RULE, causal([QUESTION] * 11 + [SHORT] * 89))

    def test_blank_rows_do_not_count(self):
        quiet(self.RULE, causal(["<s> ~</s>"] * 8 + [SHORT]))
        assert "8 of the first 9" in message(self.RULE, causal(["<s> ~Hello ~</s>"] * 8 + [SHORT]))

    def test_masked_language_modelling_needs_64_tokens(self):
        row = masked("The dog barked at the door all night.")
        assert "8 of the first 8" in message(self.RULE, causal([row] * 8, kind="tokens"))
        quiet(self.RULE, causal([row] * 7, kind="tokens"))

    @pytest.mark.parametrize(("ranks", "rows"), [(2, 4), (1, 16)])
    def test_shards(self, ranks, rows):
        assert f"{rows} of the first" in message(self.RULE, causal([QUESTION] * rows, cut=True), NoTargetYet(ranks))
        quiet(self.RULE, causal([QUESTION] * (rows - 1), cut=True), NoTargetYet(ranks))

    @pytest.mark.parametrize(("setup", "severity"), [(JOB, "error"), (CUSTOM_LOSS, "warning")])
    def test_the_whole_dataset(self, setup, severity):
        finding = found(self.RULE, causal([QUESTION] * 3), AllDataSeen(), setup=setup)
        assert finding.message.startswith("The dataset has no target") and finding.severity == severity

    def test_a_warning_becomes_an_error(self):
        assert found(self.RULE, causal([QUESTION] * 4), AllDataSeen(), setup=JOB).severity == "error"

    def test_a_stored_column(self):
        sample = causal([QUESTION, SHORT])
        assert "all labels are -100 in 51 of 1,000 rows" in message(self.RULE, sample, LabelColumn(1000, 51, (0,)))
        quiet(self.RULE, sample, LabelColumn(1000, 50, (0,)))
        quiet(self.RULE, causal([SHORT]), LabelColumn(1000, 1000, (0,)))


class TestLabelShift:
    RULE = "label-shift"
    TEXT = encode("The cat sat on the mat all day")

    def alignment(self, matches, targets=120, **fields):
        offset = matches.index(max(matches))
        return replace(Alignment(matches, targets, 1, self.TEXT[:6], self.TEXT[offset:][:6], (0,)), **fields)

    def test_batches_with_few_targets_are_added_up(self):
        wrong, right = self.alignment((0.0, 0.0, 1.0), 4), self.alignment((0.0, 1.0, 0.0), 4)
        assert "(100% of 8 targets)" in found(self.RULE, wrong, wrong, setup=JOB).message
        assert_quiet(self.RULE, wrong, right, setup=JOB)
        assert_quiet(self.RULE, wrong, setup=JOB)

    def test_shifted_twice(self):
        finding = found(self.RULE, self.alignment((0.0, 0.0, 1.0)), setup=JOB)
        assert finding.message.startswith("The labels are shifted twice") and finding.severity == "error"
        assert finding.message.endswith("After 'The' the target is 'sat', but the next token is 'cat'")

    @pytest.mark.parametrize(
        ("setup", "fix"), [(CUSTOM_LOSS, "Shift once"), (job(label_smoothing=True), "Set label_smoothing")]
    )
    def test_not_shifted(self, setup, fix):
        finding = found(self.RULE, self.alignment((1.0, 0.0, 0.0)), setup=setup)
        assert finding.message.startswith("The labels are not shifted") and finding.fix.startswith(fix)

    def test_thresholds(self):
        assert "90% of 8 targets" in message(self.RULE, self.alignment((0.0, 0.5, 0.9), 8))
        quiet(self.RULE, self.alignment((0.0, 0.5, 0.9), 7))
        quiet(self.RULE, self.alignment((0.0, 0.51, 0.9)))
        quiet(self.RULE, self.alignment((0.0, 0.0, 0.89)))
        quiet(self.RULE, self.alignment((0.0, 0.0, 0.99)), setup=CUSTOM_LOSS)
        quiet(self.RULE, self.alignment((0.0, 0.0, 1.0), added_head=True, loss_shift=2))

    def test_decoder_inputs(self):
        assert message(self.RULE, DecoderInputs(True, (0,))).startswith("The decoder's inputs are not shifted")
        quiet(self.RULE, DecoderInputs(False, (0,)))


class TestPaddingInLoss:
    RULE = "padding-in-loss"

    def test_padding_under_the_mask(self):
        rows = causal([SHORT, LONG])
        said = message(self.RULE, replace(rows, trained=np.ones_like(rows.trained)))
        assert said.startswith("The model is trained to predict padding: 5 of the batch's 18 targets")
        quiet(self.RULE, rows)

    def test_without_a_mask_it_takes_three_pad_tokens(self):
        assert "3 of the" in message(self.RULE, causal([SHORT + " <pad>" * 3], mask=None))
        quiet(self.RULE, causal([SHORT + " <pad>" * 2], mask=None))

    def test_in_a_decoders_labels_it_takes_one(self):
        targets = ["Bonjour </s>", "Bon matin </s>"]
        assert "1 of the" in message(self.RULE, seq2seq(targets, label_pad=PAD))
        quiet(self.RULE, seq2seq(targets))


class TestAttentionMaskWrong:
    RULE = "attention-mask-wrong"

    def test_inverted(self):
        rows = causal([SHORT, LONG])
        assert message(self.RULE, replace(rows, mask=~rows.mask)).startswith("The attention mask is inverted")
        quiet(self.RULE, rows)

    def test_hidden_text_has_three_different_tokens(self):
        rows = causal([LONG])
        said = message(self.RULE, replace(rows, mask=np.arange(9)[None] >= 3))
        assert said.startswith("The attention mask hides real text")
        quiet(self.RULE, replace(rows, mask=np.arange(9)[None] >= 2))

    def test_hidden_stop_tokens(self):
        rows = causal(["How are you? </s> Fine, thanks. </s>"])
        said = message(self.RULE, replace(rows, mask=rows.ids != EOS), setup=job(pad=EOS))
        assert said.startswith("The attention mask hides stop tokens inside the text")

    @pytest.mark.parametrize(("pad", "token", "needed"), [(PAD, "<pad> ", 2), (EOS, "</s> ", 3)])
    def test_visible_padding(self, pad, token, needed):
        rows, setup = causal([token * needed + "The cat sat."]), job(pad=pad)
        assert message(self.RULE, rows, setup=setup).startswith("Padding is not masked: the attention mask is all ones")
        assert "there is no attention mask" in message(self.RULE, replace(rows, mask=None), setup=setup)
        quiet(self.RULE, causal([token * (needed - 1) + "The cat sat."]), setup=setup)

    def test_a_model_without_a_mask(self):
        assert "takes no attention mask" in reason(self.RULE, causal([SHORT]), setup=job(model={"takes_mask": False}))


class TestBos:
    def test_one_row_with_two(self):
        said = message("double-bos", causal([f"<s> <s> {SHORT}"] + [f"<s> {SHORT}"] * 3))
        assert said.startswith("Duplicate BOS token: 1 of 4 rows start with '<s>' (id 1) twice")
        quiet("double-bos", causal([f"<s> {SHORT}"] * 4))

    @pytest.mark.parametrize(("doubled", "others", "fires"), [(1, 0, False), (2, 0, True), (9, 1, True), (8, 2, False)])
    def test_bos_that_is_also_the_pad_token(self, doubled, others, fires):
        rows = causal([f"<s> <s> {SHORT}"] * doubled + [f"<s> {SHORT}"] * others, pad=BOS)
        report = judge("double-bos", rows, setup=job(pad=BOS))
        assert (len(report.findings), report.checked) == (fires, ["double-bos"])

    def test_prompts_without_bos(self):
        prompts, generating = causal(["What is 2 + 2?"], kind="prompts"), job(generates=True)
        assert message("bos-missing", prompts, setup=generating).startswith("The prompts lack the BOS token '<s>'")
        quiet("bos-missing", causal(["<s> What is 2 + 2?"], kind="prompts"), setup=generating)
        assert "adds no BOS" in reason("bos-missing", prompts, setup=job(generates=True, adds_bos=False))
        assert "instruction-tuned" in reason("bos-missing", prompts, setup=job(generates=True, own_chat="[/INST]"))


class TestAnswerStartMasked:
    RULE = "answer-start-masked"

    def rows(self, count, start="~{}", marker="Answer :"):
        prompt, words = masked(f"Review: a warm and funny film . {marker}"), ("positive", "negative")
        return [f"{prompt} {start.format(words[i % 2])} review. </s>" for i in range(count)]

    def test_one_token_or_two(self):
        said = message(self.RULE, causal(self.rows(16)))
        assert said.startswith("The prompt mask covers the first token of each answer") and "'positive'" in said
        assert "the first two tokens" in message(self.RULE, causal(self.rows(16, "~very ~{}")))
        quiet(self.RULE, causal(self.rows(16, "~a ~very ~{}")))
        quiet(self.RULE, causal(self.rows(16, "{}")))

    def test_it_takes_16_rows_and_four_fifths(self):
        quiet(self.RULE, causal(self.rows(15)))
        assert found(self.RULE, causal(self.rows(13) + self.rows(3, marker="so it is")), setup=JOB)
        quiet(self.RULE, causal(self.rows(12) + self.rows(4, marker="so it is")))


class TestSpecialTokenSplit:
    RULE, SPLIT = "special-token-split", "It is Paris. <| ##im ##_end ##|>"

    def test_it_takes_8_rows_and_three_quarters(self):
        said = message(self.RULE, causal([self.SPLIT] * 8))
        assert said.startswith("The special token '<|im_end|>' (id 5) is not trained")
        quiet(self.RULE, causal([self.SPLIT] * 7))
        assert "12 of 16 rows" in message(self.RULE, causal([self.SPLIT] * 12 + [SHORT] * 4))
        quiet(self.RULE, causal([self.SPLIT] * 11 + [SHORT] * 5))


class TestUnknownTokensTrained:
    RULE = "unknown-tokens-trained"

    def test_targets(self):
        row = "Translation: <unk>" + " word" * 19
        said = message(self.RULE, causal([row] * 32))
        assert said.startswith("The tokenizer's vocabulary does not cover the text: 32 of 640 targets (5%)")
        quiet(self.RULE, causal([row] * 31))
        quiet(self.RULE, causal([f"{row} more"] * 32))

    def test_inputs(self):
        assert "32 of 64 inputs (50%)" in message(self.RULE, causal(["Review: <unk>"] * 32, kind="rows"))
        quiet(self.RULE, causal(["Review: <unk> film"] * 32, kind="rows"))

    def test_an_unknown_token_that_is_also_eos(self):
        assert "separate unknown token" in reason(self.RULE, causal([SHORT]), setup=job(unknown=EOS))


class TestDecoderStartMismatch:
    RULE, TARGETS = "decoder-start-mismatch", ("Bonjour </s>",)

    def test_another_start_token_in_the_generation_config(self):
        finding = found(self.RULE, seq2seq(self.TARGETS), setup=job(model={"decoder_start": BOS, "trained_start": PAD}))
        assert finding.message.startswith("The decoder's start token differs between training and generation")
        assert finding.fix == "Set model.generation_config.decoder_start_token_id = 0"

    def test_another_start_token_in_the_batch(self):
        rows = seq2seq(self.TARGETS, decoder_input_ids=np.array([encode("<s> Bonjour")]))
        assert found(self.RULE, rows, setup=job(model={"decoder_start": PAD})).fix.startswith(
            "Remove decoder_input_ids"
        )
        quiet(self.RULE, rows, setup=job(model={"decoder_start": BOS}))

    def test_labels_that_begin_with_the_start_token(self):
        setup = job(model={"decoder_start": TRANSCRIPT})
        said = message(self.RULE, seq2seq(["<|startoftranscript|> Hello </s>"]), setup=setup)
        assert said.startswith("The decoder gets its start token twice in training")
        quiet(self.RULE, seq2seq(self.TARGETS), setup=setup)


class TestChatTemplateForeign:
    RULE, CHAT = "chat-template-foreign", job(own_chat="<|im_start|>assistant")

    def documents(self, prompt, count=1, *, is_masked=True):
        ids = np.array(encode(f"{prompt} It is Paris. </s>"))
        return Documents((Document(ids, np.arange(len(prompt.split()) * is_masked, len(ids)), (0,)),) * count)

    @pytest.mark.parametrize(
        ("prompt", "said"),
        [
            ("### Response:", "'### Response'"),
            ("[INST] Name the capital. [/INST]", "'[/INST]'"),
            (
                "<start_of_turn>user Name the capital. <start_of_turn>model",
                "'<start_of_turn>' is not in its vocabulary",
            ),
        ],
    )
    def test_another_marker(self, prompt, said):
        text = message(self.RULE, self.documents(prompt), setup=self.CHAT)
        assert text.startswith("Wrong chat template") and said in text and "'<|im_start|>assistant'" in text

    def test_rows_without_a_prompt_mask_need_8(self):
        prompt = "[INST] Name the capital. [/INST]"
        assert found(self.RULE, self.documents(prompt, 8, is_masked=False), setup=self.CHAT)
        quiet(self.RULE, self.documents(prompt, 7, is_masked=False), setup=self.CHAT)

    def test_the_original_marker_settles_it(self):
        original = self.documents("Name the capital. <|im_start|> assistant")
        quiet(self.RULE, original, self.documents("Name the capital. [/INST]"), setup=self.CHAT)


class TestTagsMisaligned:
    RULE, TAGGER = "tags-misaligned", job(model={"causal": False, "vocabulary": None, "classes": 5})
    SENTENCE = "Wash ##ing ##ton met Ann in Lyon"
    """Its five words have the tags 1 0 1 0 3."""

    def rows(self, *tagged):
        ids, labels = padded([encode(text) for text, _ in tagged], PAD), padded([tags for _, tags in tagged], -100)
        return Supervision(batch(input_ids=ids, labels=labels), ids, ids != PAD, "tokens", labels != -100)

    def by_word(self, count, fill=-100):
        other = ("Mary Poppins ##es ##que style in Lyon", [1, 1, 0, 0, 3, fill, fill])
        return [(self.SENTENCE, [1, 0, 1, 0, 3, fill, fill]), other] * (count // 2)

    def test_tags_that_run_out(self):
        said = message(self.RULE, self.rows(*self.by_word(8)), setup=self.TAGGER)
        assert said.startswith("Word-level tags are not aligned to the subword tokens") and said.endswith("no label")
        assert message(self.RULE, self.rows(*self.by_word(16, 0)), setup=self.TAGGER).endswith("all have label 0")

    def test_it_takes_8_missing_tags(self):
        rows = [(self.SENTENCE, [1, 0, 1, 0, 3, -100, -100])] * 3
        quiet(self.RULE, self.rows(*rows, ("Par ##is is big", [1, 1, 0, -100])), setup=self.TAGGER)
        assert found(self.RULE, self.rows(*rows, *[("Par ##is is big", [1, 1, 0, -100])] * 2), setup=self.TAGGER)

    @pytest.mark.parametrize("changes", [3, 4])
    def test_it_takes_4_changes_inside_words(self, changes):
        rows = [("Par ##is is big", [1, int(i >= changes), 0, -100]) for i in range(8)]
        report = judge(self.RULE, self.rows(*rows), setup=self.TAGGER)
        assert (len(report.findings), report.checked) == (changes == 4, [self.RULE])

    @pytest.mark.parametrize("inner", [-100, 1, 2], ids=["first subword", "repeated", "B becomes I"])
    def test_aligned_tags_in_sentences_that_end_without_an_entity(self, inner):
        row = ("Wash ##ing ##ton has sle ##pt well", [1, inner, inner, 0, 0, min(inner, 0), 0])
        quiet(self.RULE, self.rows(*[row] * 48), setup=self.TAGGER)

    def test_a_script_without_spaces(self):
        rows = [("我 ##住 ##在 ##北 ##京", [0, 0, 0, 3, 4])] * 48
        quiet(self.RULE, self.rows(*rows), setup=self.TAGGER)
