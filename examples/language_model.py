"""Scores English text with a language model, and measures how far it is from a larger one.

    pip install torch transformers
    python -m examples.language_model [--model NAME_OR_FOLDER] [--teacher ...] [--text FILE]

By default it downloads distilbert/distilgpt2 and openai-community/gpt2 from Hugging Face.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import cyloss

MODEL, TEACHER = "distilbert/distilgpt2", "openai-community/gpt2"
PADDING = -100  # the label that cyloss ignores by default
TEXTS = [
    "The river rose during the night, and by morning the road to the village was under water.",
    "She opened the letter, read it twice, and put it back in the envelope.",
    "Water boils at a lower temperature in the mountains, because the air pressure is lower "
    "there than it is at sea level, so food takes longer to cook.",
    "Thank you very much.",
]


def padded_batch(model: str, texts: Sequence[str]) -> np.ndarray:
    """Token numbers, with PADDING after the end of each text."""
    encoded = AutoTokenizer.from_pretrained(model)(list(texts), truncation=True)["input_ids"]
    longest = max(map(len, encoded))
    return np.array([tokens + [PADDING] * (longest - len(tokens)) for tokens in encoded])


def logits_of(model: str, tokens: np.ndarray) -> np.ndarray:
    network = AutoModelForCausalLM.from_pretrained(model)
    inputs, mask = torch.from_numpy(tokens.clip(0)), torch.from_numpy(tokens != PADDING)
    with torch.inference_mode():
        return np.asarray(network(inputs, attention_mask=mask).logits.float())


def score(logits: np.ndarray, teacher_logits: np.ndarray, tokens: np.ndarray) -> dict[str, float]:
    # Position i predicts token i + 1. These slices are read where they lie.
    logits, teacher_logits, labels = logits[:, :-1], teacher_logits[:, :-1], tokens[:, 1:]
    is_real = labels != PADDING
    log_prob, entropy, rank = cyloss.label_scores(logits, labels)

    def divergence(beta: float) -> float:
        return float(
            cyloss.distillation_loss(logits, teacher_logits, beta=beta, sample_weight=is_real)
        )

    return {
        "perplexity": math.exp(-log_prob[is_real].mean(dtype=float)),
        "top-1 accuracy": (rank[is_real] == 0).mean(),
        "top-5 accuracy": (rank[is_real] < 5).mean(),
        "entropy": entropy[is_real].mean(dtype=float),
        "KL(teacher, model)": divergence(0),
        "KL(model, teacher)": divergence(1),
        "Jensen-Shannon": divergence(0.5),
    }


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder")
    parser.add_argument("--teacher", default=TEACHER, help="one with the same vocabulary")
    parser.add_argument("--text", type=Path, help="a file with a text on each line")
    given = parser.parse_args(arguments)
    lines = given.text.read_text("utf-8").splitlines() if given.text else TEXTS
    texts = [line for line in lines if line.strip()]
    tokens = padded_batch(given.model, texts) if texts else np.empty((0, 0))
    if tokens.shape[1] < 2:
        parser.error("there is nothing to predict; expected a text of two tokens or more")
    scores = score(logits_of(given.model, tokens), logits_of(given.teacher, tokens), tokens)
    for name, value in scores.items():
        print(f"{name:20}{value:10.4f}")


if __name__ == "__main__":
    main()
