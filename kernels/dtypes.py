"""The number types of weights and KV, and the names of array types."""

from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Tensor = NDArray[Any]
Floats = NDArray[np.float32]
Indices = NDArray[np.int32]
Quantization = Literal["int8"]

DTYPES: dict[str, np.dtype[Any]] = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
}
