"""The recipe for Whisper, on speech from espeak-ng."""

import io
import random
import subprocess
import wave
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    WhisperFeatureExtractor,
    WhisperForConditionalGeneration,
    WhisperProcessor,
    WhisperTokenizer,
)

from sweeps.cases import measures
from sweeps.cases.measures import IGNORED, Measure
from sweeps.cases.run import Row, Run
from sweeps.checkpoints import sentences
from sweeps.checkpoints.recipe import RESIZED, SETTINGS, splits

WHISPER = "openai/whisper-tiny"
SYNTHESIZER = "espeak-ng"
VOICES = ["en-us", "en-gb", "en-us+f3", "en-gb+m3"]
RATE, SECONDS, POSITIONS_PER_SECOND = 16_000, 3, 50


def speak(text: str, rng: random.Random) -> np.ndarray:
    command = [SYNTHESIZER, "--stdout", "-v", rng.choice(VOICES), "-s", str(rng.randint(160, 190)), text]
    with wave.open(io.BytesIO(subprocess.run(command, capture_output=True, check=True).stdout)) as sound:
        rate = sound.getframerate()
        samples = np.frombuffer(sound.readframes(SECONDS * rate), np.int16) / 2**15
    resampled = np.fft.irfft(np.fft.rfft(samples, SECONDS * rate), SECONDS * RATE) * RATE / rate
    return resampled.astype(np.float32)


def save_with_short_window() -> None:
    """A window of 3 seconds costs a tenth of the usual 30."""
    model = WhisperForConditionalGeneration.from_pretrained(WHISPER)
    model.config.max_source_positions = SECONDS * POSITIONS_PER_SECOND
    positions = model.model.encoder.embed_positions.weight
    positions.data = positions.data[: model.config.max_source_positions].clone()
    model.generation_config.update(language="en", task="transcribe", forced_decoder_ids=None)
    model.save_pretrained(RESIZED)
    tokenizer = WhisperTokenizer.from_pretrained(WHISPER, language="en", task="transcribe")
    WhisperProcessor(WhisperFeatureExtractor(chunk_length=SECONDS), tokenizer).save_pretrained(RESIZED)


def collate(rows: list[Row]) -> dict[str, Any]:
    labels = pad_sequence([torch.tensor(row["labels"]) for row in rows], batch_first=True, padding_value=IGNORED)
    return {"input_features": torch.stack([row["input_features"] for row in rows]), "labels": labels}


def whisper_tiny(run: Run) -> Measure:
    """Whisper-tiny, with a frozen encoder and a window of 3 seconds, transcribes a synthetic voice."""
    save_with_short_window()
    processor, model = (
        WhisperProcessor.from_pretrained(RESIZED),
        WhisperForConditionalGeneration.from_pretrained(RESIZED),
    )
    model.freeze_encoder()
    model.model.decoder.embed_tokens.requires_grad_(False)

    def encode(row: Row) -> Row:
        features = processor.feature_extractor(speak(row["text"], run.random), sampling_rate=RATE, return_tensors="pt")
        # The model puts the first token back when it shifts the labels.
        labels = processor.tokenizer(f" {row['target']}")["input_ids"][1:]
        return {"input_features": features["input_features"][0], "labels": labels}

    batch = collate([encode(row) for row in run.rows(sentences.request, 24)])
    before = measures.row_losses(model, batch)
    datasets = ([encode(row) for row in rows] for rows in splits(run, sentences.request, 200, 48))
    arguments = run.arguments(Seq2SeqTrainingArguments, **SETTINGS, learning_rate=1e-4, per_device_train_batch_size=5)
    run.train(Seq2SeqTrainer(model, arguments, collate, *datasets, processing_class=processor))
    return measures.compare("loss", measures.row_losses(model, batch), before, lower_is_better=True)
