"""The families that run on Baton's own kernels."""

from baton.engine.models.families import gpt2, granite, llama, opt

FAMILIES = (
    *(llama.LLAMA, llama.MISTRAL, llama.QWEN2, llama.QWEN3),
    gpt2.GPT2,
    opt.OPT,
    *(granite.GRANITE, granite.GRANITE_MOE),
)
