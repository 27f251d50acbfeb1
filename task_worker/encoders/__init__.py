"""Encoders: models that turn a whole text into a vector, or a pair of texts into a score."""
