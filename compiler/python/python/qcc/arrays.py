"""Arrays of NumPy and PyTorch, as the native module takes them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import DataError

Encoded = tuple[str, tuple[int, ...], bytes]
"""An array's `dtype.str`, its shape and its bytes."""


def as_array(values: Any) -> NDArray[Any]:
    # A PyTorch tensor may carry gradients, lie on a GPU, or be of a type that NumPy lacks.
    if hasattr(values, "detach") and hasattr(values, "is_floating_point"):
        values = values.detach().cpu()
        if values.is_floating_point() and str(values.dtype) not in ("torch.float16", "torch.float64"):
            values = values.float()
    try:
        return np.asarray(values)
    except ValueError as cause:
        raise DataError(f"these values are not an array: {cause}") from None


def encode(values: object) -> Encoded:
    array = as_array(values)
    array = array.astype(array.dtype.newbyteorder("<"), copy=False)
    return array.dtype.str, array.shape, array.tobytes()


def decode(encoded: Encoded) -> NDArray[Any]:
    dtype, shape, values = encoded
    return np.frombuffer(values, dtype).reshape(shape)


def in_order(names: list[str], inputs: tuple[object, ...], named: Mapping[str, object]) -> tuple[object, ...]:
    """An array for each of `names`, from arrays given in order, by keyword or in a dict."""
    if len(inputs) == 1 and isinstance(inputs[0], Mapping):
        named = {**inputs[0], **named}
        inputs = ()
    if not named and len(inputs) == len(names):
        return inputs
    rest = names[len(inputs) :]
    if len(inputs) > len(names) or named.keys() != set(rest):
        raise DataError(f"the inputs are {names}, but {len(inputs)} arrays and {list(named)} were given")
    return (*inputs, *[named[name] for name in rest])
