"""Turns a step's logits into tokens.

To add a sampler option, follow `min_p` through these files:

1. `Sampling` in `runtime/requests.py` and in `protos/worker.proto`. Then run `make protos`.
2. `frontend/api/body.py` for HTTP, `baton/sampling_params.py` for Python, and
   `runtime/model_files/text_files.py` if a model's generation_config.json may set its default.
3. `rows.py`, which passes filters on. A penalty goes in `host_sampler.py` and `device_sampler.py`
   instead, and an option that needs state between tokens in `logits_processor.py`.
4. The three implementations: `kernels/sampling.py`, `kernels/triton/sampling/` (start at
   `table.py`), and `kernels/native/` (`abi.py`, `csrc/abi.h` and `csrc/sampler.h`). `make setup`
   compiles the last.
5. `vllm.py` and `llamacpp.py` in `worker/adapters/`, to pass it to external engines.
"""
