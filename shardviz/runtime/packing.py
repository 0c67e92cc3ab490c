"""Users' functions and values as bytes, with the memory of tensors and arrays left where it is."""

import functools
import io
import marshal
import pickle
import sys
import types
from typing import Any

import cloudpickle

# A pickle and the buffers that it refers to. A channel carries it unopened, so that a value which
# cannot be rebuilt is the failure of one call and not of the connection.
Parcel = list[pickle.PickleBuffer]

# Where tensors that were on a GPU are put on arrival. A CUDA rank sets this to its own card.
arrival_device = "cpu"


def pack(value: Any) -> Parcel:
    """Serialize a value. Functions and classes that were defined in a cell travel by value."""
    buffers: Parcel = []
    file = io.BytesIO()
    _Pickler(file, protocol=5, buffer_callback=buffers.append).dump(value)
    return [pickle.PickleBuffer(file.getvalue()), *buffers]


def unpack(parcel: Parcel) -> Any:
    """Rebuild a value on top of the parcel's own memory."""
    return pickle.loads(parcel[0], buffers=parcel[1:])


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if type(value) is getattr(torch, "Tensor", None) and _is_dense(value):
            return _reduce_tensor(value)
        if isinstance(value, types.CodeType):
            # cloudpickle drops the file's name, which tracebacks and traces need.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, types.FunctionType):
            _send_by_value_unless_importable(value.__module__)
        return super().reducer_override(value)


@functools.cache
def _send_by_value_unless_importable(name: str | None) -> None:
    """A module that was loaded from a path, as test runners do, cannot be imported by a rank."""
    module = sys.modules.get(name or "")
    if name is None or name == "__main__" or not getattr(module, "__file__", None):
        return
    package = name.partition(".")[0]
    if not any(finder.find_spec(package, None) for finder in sys.meta_path):
        cloudpickle.register_pickle_by_value(module)


def _is_dense(tensor: Any) -> bool:
    import torch

    special = tensor.is_quantized or tensor.is_nested or tensor.is_meta or vars(tensor)
    return tensor.layout == torch.strided and not special


def _reduce_tensor(tensor: Any) -> tuple[Any, ...]:
    """Send a tensor's own elements; torch's pickling copies the whole storage behind a view."""
    import torch

    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    raw = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
    facts = (tensor.dtype, tuple(tensor.shape), tensor.requires_grad, tensor.is_cuda)
    return _rebuild_tensor, (pickle.PickleBuffer(raw), *facts)


def _rebuild_tensor(
    memory: Any, dtype: Any, shape: tuple[int, ...], requires_grad: bool, was_on_gpu: bool
) -> Any:
    import torch

    if 0 in shape:
        tensor = torch.empty(shape, dtype=dtype)
    else:
        tensor = torch.frombuffer(memory, dtype=dtype).reshape(shape).detach()
    return tensor.to(arrival_device if was_on_gpu else "cpu").requires_grad_(requires_grad)
