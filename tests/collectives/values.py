"""Values to send, and a comparison that forgives nothing."""

from collections import OrderedDict
from decimal import Decimal
from fractions import Fraction

import numpy as np
import torch

from shardviz import InputError

TEXTS = ["", "a", "héllo", "日本語", "\0", "a\0b\0", " \n", "👩‍💻", "\ud800", "\udc00\ud83d\ude00"]
NUMBERS = [0.1, 2**24 + 1, -(2**200), True, -0.0, float("nan"), 1e-320, 1 + 2j, Decimal("0.10")]
OTHERS = [
    *(None, b"", b"\0\xff", bytearray(b"a"), Fraction(1, 3), {1, 2}, (), torch.Size([2, 3])),
    *(np.float32(0.1), np.uint64(2**64 - 1), np.str_(""), np.array(["é", ""]), np.zeros((0, 3))),
    np.arange(6).reshape(2, 3).T,
    {"a": [1, ("b", None)], 2: OrderedDict(ids=torch.arange(3), flags=torch.tensor([True]))},
    torch.arange(12).reshape(3, 4).T,
    torch.tensor([1 + 2j]).conj(),
    torch.arange(10)[::5][:1],
    torch.empty(2, 0, 3),
    torch.tensor(0.1, dtype=torch.float64),
]
DTYPES = [
    *(torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float8_e4m3fn, torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
]


def exactly(value):
    """Plain data that is equal only for values of the same types, shapes and digits."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return type(value).__name__, str(value.dtype), tuple(value.shape), repr(value.tolist())
    if isinstance(value, dict):
        return type(value).__name__, [exactly(item) for item in value.items()]
    if isinstance(value, list | tuple):
        return type(value).__name__, [exactly(item) for item in value]
    return type(value).__name__, repr(sorted(value) if isinstance(value, set) else value)


def refusal(function, *args, **options):
    """The message of the InputError that the call raises."""
    try:
        function(*args, **options)
    except InputError as error:
        return str(error)
    raise AssertionError("the call was not refused")
