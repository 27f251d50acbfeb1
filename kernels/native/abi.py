"""The records of `csrc/abi.h` and the functions of `csrc/library.cpp`, for ctypes."""

from ctypes import (
    CDLL,
    POINTER,
    Structure,
    c_bool,
    c_double,
    c_float,
    c_int32,
    c_int64,
    c_ssize_t,
    c_void_p,
)
from pathlib import Path

DTYPE_CODES = {"float32": 0, "float16": 1, "bfloat16": 2, "int8": 3}


class Matrix(Structure):
    _fields_ = (
        ("panels", c_void_p),
        ("bias", c_void_p),
        ("num_panels", c_int32),
        ("depth", c_int32),
        ("dtype", c_int32),
    )


class Layer(Structure):
    _fields_ = (
        ("attention_norm", c_void_p),
        ("mlp_norm", c_void_p),
        ("qkv", Matrix),
        ("output", Matrix),
        ("gate_up", Matrix),
        ("down", Matrix),
    )


class KvPool(Structure):
    _fields_ = (("blocks", c_void_p), ("block_size", c_int32), ("dtype", c_int32))


class Model(Structure):
    _fields_ = (
        ("layers", POINTER(Layer)),
        ("final_norm", c_void_p),
        ("rope_frequencies", c_void_p),
        ("embedding", Matrix),
        ("head", Matrix),
        ("pool", KvPool),
        ("num_layers", c_int32),
        ("hidden_size", c_int32),
        ("num_heads", c_int32),
        ("num_kv_heads", c_int32),
        ("head_dim", c_int32),
        ("norm_eps", c_float),
        ("rope_scale", c_float),
    )


class Batch(Structure):
    _fields_ = (
        ("positions", c_void_p),
        ("row_starts", c_void_p),
        ("blocks", c_void_p),
        ("block_starts", c_void_p),
        ("num_sequences", c_int32),
    )


class Choice(Structure):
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
        (library.baton_open, c_void_p, (POINTER(Model), c_int32)),
        (library.baton_close, None, (c_void_p,)),
        (library.baton_embed, None, (c_void_p, c_void_p, c_int32, rows)),
        (library.baton_run, c_bool, (c_void_p, POINTER(Batch), rows, c_int32, c_int32)),
        (library.baton_stages_run, c_int64, (c_void_p,)),
        (library.baton_logits, c_bool, (c_void_p, rows, c_int32, rows)),
        (library.baton_choose, c_bool, (c_void_p, rows, c_int32, c_int32, c_void_p, c_void_p)),
    ):
        function.restype, function.argtypes = result, arguments
    return library
