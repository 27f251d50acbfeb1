"""The families that run on Baton's own kernels."""

from baton.engine.models.families import gemma3, gemma4, gpt2, granite, llama, opt

FAMILIES = (
    *(llama.LLAMA, llama.MISTRAL, llama.QWEN2, llama.QWEN3),
    *(gemma3.GEMMA3, gemma4.GEMMA4, gemma4.GEMMA4_UNIFIED),
    gpt2.GPT2,
    opt.OPT,
    *(granite.GRANITE, granite.GRANITE_MOE),
)
