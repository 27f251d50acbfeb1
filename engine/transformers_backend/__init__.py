"""Runs a causal model that has no family: transformers' forward pass, with our paged attention.

A step's rows are one flat sequence with `position_ids`. That is right only if attention is the one
place where tokens meet, so `architecture.py` tests each model before its weights are read.
Every module here imports torch, so import them only when a model needs them.
"""

import os

# Some models would otherwise download kernels from the hub, and run them.
os.environ["USE_HUB_KERNELS"] = "NO"
