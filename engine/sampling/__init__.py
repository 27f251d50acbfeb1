"""Turns a step's logits into tokens.

To add a sampler option, follow `min_p` through these files:

1. `Sampling` in `runtime/requests.py`, and the message of that name in `protos/worker.proto`.
2. `frontend/api/body.py` for HTTP, and `baton/sampling_params.py` for the Python API.
3. `sampler.py`. An option that edits logits, like a penalty, ends there. One that keeps state
   between tokens, like `min_tokens`, goes in `logits_processor.py`.
4. An option that filters tokens, like `min_p`, goes on to `RowSampling` in `kernels/sampling.py`,
   to `kernels/triton/logits.py`, and to `abi.py`, `abi.h` and `sampler.h` in `kernels/native/`.
5. To pass it to external engines, `vllm.py` and `llamacpp.py` in `worker/adapters/`.
"""
