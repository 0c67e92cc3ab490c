"""One vector instruction that numba does not reach by itself: AVX-512's compress."""

from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 8


def _has_compress() -> bool:
    """Without the instruction, LLVM's stand-in for it is slower than a plain loop."""
    if config.CPU_NAME is not None:  # numba was told to compile for another CPU than this one
        return False
    try:
        return binding.llvm_version_info[0] >= 20 and binding.get_host_cpu_features()["avx512vl"]
    except (KeyError, RuntimeError):  # not x86, or LLVM cannot tell
        return False


HAS_COMPRESS = _has_compress()


@intrinsic
def compress(
    typing: Any, values: Any, labels: Any, start: Any, label: Any, output: Any, at: Any
) -> Any:
    """Of `LANES` values from `start`, put those with the label at `output[at]`, and count them.

    It writes `LANES` places whatever the count. The arrays must be contiguous.
    """

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def lanes(array: int, index: int) -> Any:
            data = context.make_array(signature.args[array])(
                context, builder, arguments[array]
            ).data
            vector = ir.VectorType(context.get_data_type(signature.args[array].dtype), LANES)
            return builder.bitcast(builder.gep(data, [arguments[index]]), vector.as_pointer())

        given, marks = (builder.load(lanes(array, 2), align=1) for array in (0, 1))
        wanted = ir.Constant(marks.type, None)
        for lane in range(LANES):
            wanted = builder.insert_element(wanted, arguments[3], ir.IntType(32)(lane))
        mask = builder.icmp_unsigned("==", marks, wanted)
        function = cgutils.get_or_insert_function(
            builder.module,
            ir.FunctionType(given.type, [given.type, mask.type, given.type]),
            f"llvm.experimental.vector.compress.v{LANES}{given.type.element}",
        )
        builder.store(builder.call(function, [given, mask, given]), lanes(4, 5), align=1)
        return builder.zext(builder.ctpop(builder.bitcast(mask, ir.IntType(LANES))), ir.IntType(64))

    return types.int64(values, labels, types.int64, types.uint8, output, types.int64), build
