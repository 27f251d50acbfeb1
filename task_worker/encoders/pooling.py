"""Turns the hidden states of a text's tokens into one vector, as sentence-transformers does."""

from collections.abc import Sequence

import numpy as np

from baton.engine.models.sentence_files import Pooling
from baton.runtime.cards import EncoderCard
from baton.runtime.embeddings import Vectors

_SMALLEST_NORM = 1e-12


def pool(texts: Sequence[Vectors], modes: Sequence[Pooling]) -> Vectors:
    """A row for each text, with the results of the modes side by side."""
    return np.hstack([[_pool(text, mode) for text in texts] for mode in modes])


def normalize_and_cut(vectors: Vectors, card: EncoderCard) -> Vectors:
    if card.is_normalized:
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), _SMALLEST_NORM)
    return vectors[:, : card.dimensions]


def _pool(rows: Vectors, mode: Pooling) -> Vectors:
    match mode:
        case "cls":
            pooled = rows[0]
        case "lasttoken":
            pooled = rows[-1]
        case "max":
            pooled = rows.max(0)
        case "mean":
            pooled = rows.mean(0)
        case "mean_sqrt_len_tokens":
            pooled = rows.sum(0) / len(rows) ** 0.5
        case "weightedmean":
            weights = np.arange(1, len(rows) + 1, dtype=np.float32)
            pooled = weights @ rows / weights.sum()
    return np.asarray(pooled, np.float32)
