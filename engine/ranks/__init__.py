"""Tensor, pipeline and context parallelism: one worker that is several processes, or ranks.

Rank 0 has the engine. It starts the others (`rendezvous.py`, `leader.py`) and sends them each
step's batch (`rank_group.py`). Every rank runs its shard, and exchanges activations (`model.py`).
"""
