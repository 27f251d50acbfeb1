"""Turns a step's logits into tokens.

To add a sampler option, follow `min_p` through these files:

1. `Sampling` in `runtime/requests.py` and in `protos/worker.proto`. Then run `make protos`.
2. `frontend/api/body.py` for HTTP, `baton/sampling_params.py` for Python, and
   `runtime/model_files/text_files.py` if a model's generation_config.json may set its default.
3. `sampler.py`, which applies penalties and passes filters on. An option that needs state between
   tokens goes in `logits_processor.py` instead.
4. The three implementations: `kernels/sampling.py`, `kernels/triton/logits.py`, and
   `kernels/native/` (`abi.py`, `csrc/abi.h` and `csrc/sampler.h`). `make setup` compiles the last.
5. `vllm.py` and `llamacpp.py` in `worker/adapters/`, to pass it to external engines.
"""
