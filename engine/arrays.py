"""NumPy arrays in a checkpoint. `weights_only=True` refuses them, so each is stored as a dict."""

import copy
from typing import Any, Final

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from numpy.typing import NDArray

DTYPE: Final = "__numpy_dtype__"
"""The key that marks such a dict."""


def encode(array: NDArray[Any]) -> dict[str, Any]:
    """Its "bytes" are a tensor, which shares the array's memory where it can."""
    fortran = array.flags.f_contiguous and not array.flags.c_contiguous
    flat = np.require(array.ravel("F" if fortran else "C"), requirements=["C", "W"])
    return {
        DTYPE: dtype_to_descr(array.dtype),
        "shape": array.shape,
        "fortran": fortran,
        "bytes": torch.from_numpy(flat.view(np.uint8) if flat.nbytes else np.empty(0, np.uint8)),
    }


def decode(value: Any) -> Any:
    """Saved state with its arrays as arrays again. What holds none is not copied."""
    if isinstance(value, dict):
        if DTYPE in value:
            dtype, data = descr_to_dtype(value[DTYPE]), value["bytes"].numpy().copy()
            flat = data.view(dtype) if data.size else np.empty(0, dtype)
            return flat.reshape(value["shape"], order="F" if value["fortran"] else "C")
        changed = {k: new for k, old in value.items() if (new := decode(old)) is not old}
        if changed:
            value = copy.copy(value)
            for key, new in changed.items():
                value[key] = new
    elif type(value) in (list, tuple):
        items = [decode(item) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return type(value)(items)
    return value
