"""Sending a request to a worker, and to another one if that worker is lost.

Start at `dispatcher.py`. A request passes through `prepare.py`, which tokenizes it for a version
of the model, and then `failover.py`, which runs it. The parts that depend on the task are in
`choice.py` and `generation.py` for text generation, and in `embeddings.py`.
"""
