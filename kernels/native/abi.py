"""The ctypes declarations of the structs in `csrc/abi.h` and the functions in `library.cpp`."""

from ctypes import (
    CDLL,
    POINTER,
    Structure,
    c_bool,
    c_double,
    c_float,
    c_int8,
    c_int32,
    c_int64,
    c_ssize_t,
    c_void_p,
)
from dataclasses import replace
from pathlib import Path
from typing import Any

from baton.kernels.matrices import LINEAR_LAYOUTS, QuantLayout, int4_levels

_FORMS = "float32", "float16", "bfloat16", *LINEAR_LAYOUTS, int4_levels(())
NORM_CODES = {"rms": 0, "layer": 1}
ACTIVATION_CODES = {"silu": 0, "relu": 1, "gelu_tanh": 2}


def dtype_code(form: str | QuantLayout) -> int:
    return _FORMS.index(form if isinstance(form, str) else replace(form, levels=()))


class Matrix(Structure):
    _fields_ = (
        ("panels", c_void_p),
        ("bias", c_void_p),
        ("order", c_void_p),
        ("levels", c_int8 * 16),
        ("num_panels", c_int32),
        ("width", c_int32),
        ("depth", c_int32),
        ("dtype", c_int32),
    )


class Codes(Structure):
    _fields_ = (("codes", c_void_p), ("scales", c_void_p), ("offsets", c_void_p))


class Norm(Structure):
    _fields_ = (("weight", c_void_p), ("bias", c_void_p))


class Layer(Structure):
    _fields_ = (
        ("attention_norm", Norm),
        ("query_norm", Norm),
        ("key_norm", Norm),
        ("mlp_norm", Norm),
        ("qkv", Matrix * 3),
        ("output", Matrix),
        ("gate_up", Matrix),
        ("gate", Matrix),
        ("up", Matrix),
        ("down", Matrix),
        ("window", c_int32),
    )


class KvPool(Structure):
    _fields_ = (("blocks", c_void_p), ("block_size", c_int32), ("dtype", c_int32))


class Model(Structure):
    _fields_ = (
        ("layers", POINTER(Layer)),
        ("final_norm", Norm),
        ("rope_frequencies", c_void_p),
        ("embedding", Matrix),
        ("positions", Matrix),
        ("head", Matrix),
        ("pool", KvPool),
        ("num_layers", c_int32),
        ("hidden_size", c_int32),
        ("num_heads", c_int32),
        ("num_kv_heads", c_int32),
        ("head_dim", c_int32),
        ("norm_eps", c_float),
        ("rope_scale", c_float),
        ("norm_kind", c_int32),
        ("activation", c_int32),
        ("is_post_norm", c_int32),
        ("keeps_residual", c_int32),
    )


class Batch(Structure):
    _fields_ = (
        ("positions", c_void_p),
        ("row_starts", c_void_p),
        ("blocks", c_void_p),
        ("block_starts", c_void_p),
        ("held", c_void_p),
        ("num_sequences", c_int32),
    )


class CoreTable(Structure):
    _fields_ = (
        ("busy_until_ns", c_void_p),
        ("num_slots", c_int32),
        ("slot", c_int32),
        ("num_cores", c_int32),
        ("min_threads", c_int32),
    )


class RowSampling(Structure):
    _fields_ = (
        ("fraction", c_double),
        ("temperature", c_float),
        ("top_p", c_float),
        ("min_p", c_float),
        ("top_k", c_int32),
    )


class Rows(Structure):
    _fields_ = (("data", c_void_p), ("stride", c_ssize_t))


def open_library(path: Path) -> CDLL:
    library, rows = CDLL(str(path)), POINTER(Rows)
    for function, result, arguments in (
        (library.baton_processor_level, c_int32, ()),
        (library.baton_lanes, c_int32, ()),
        (library.baton_panel_bytes, c_int64, (c_int32, c_int32)),
        (library.baton_pack, None, (c_void_p, c_int32, c_void_p, c_int32, POINTER(Matrix))),
        (library.baton_pack_codes, None, (POINTER(Codes), c_void_p, c_int32, POINTER(Matrix))),
        (library.baton_open, c_void_p, (POINTER(Model), c_int32)),
        (library.baton_share_cores, None, (c_void_p, POINTER(CoreTable))),
        (library.baton_close, None, (c_void_p,)),
        (library.baton_embed, c_bool, (c_void_p, c_void_p, c_void_p, c_int32, rows)),
        (library.baton_run, c_bool, (c_void_p, POINTER(Batch), rows, c_int32, c_int32)),
        (library.baton_attended, None, (c_void_p, rows, rows)),
        (library.baton_stages_run, c_int64, (c_void_p,)),
        (library.baton_logits, c_bool, (c_void_p, rows, c_int32, rows)),
        (library.baton_choose, c_bool, (c_void_p, rows, c_int32, c_int32, c_void_p, c_void_p)),
    ):
        function.restype, function.argtypes = result, arguments
        if result in (c_bool, c_void_p):
            function.errcheck = _check_allocated
    return library


def _check_allocated(result: Any, *_: object) -> Any:
    if not result:
        raise MemoryError("the native kernels could not allocate their scratch memory")
    return result
