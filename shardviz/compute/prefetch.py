"""Asking the CPU for memory before a kernel needs it, which numba has no word for."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_READ, _EVERY_CACHE, _DATA = 0, 3, 1  # the arguments of llvm.prefetch


@intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Start loading a contiguous `array[index]`. An index past the end does no harm."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        pointer, number = cgutils.voidptr_t, ir.IntType(32)
        form = ir.FunctionType(ir.VoidType(), [pointer, number, number, number])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], form)
        address = builder.bitcast(builder.gep(data, [arguments[1]]), pointer)
        builder.call(function, [address, *map(number, (_READ, _EVERY_CACHE, _DATA))])

    return types.void(array, types.int64), build
