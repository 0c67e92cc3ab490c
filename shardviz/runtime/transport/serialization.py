"""Users' functions and values as bytes, with the memory of tensors and arrays left where it is."""

import functools
import io
import marshal
import pickle
import sys
import types
from typing import Any

import cloudpickle

from shardviz.runtime.transport.channel import Unreceived

# A pickle and the buffers that it refers to. A channel carries it unopened, so that a value which
# cannot be rebuilt is the failure of one call and not of the connection.
Payload = list[pickle.PickleBuffer]


def pack(value: Any) -> Payload:
    """Serialize a value. Functions and classes that were defined in a cell travel by value."""
    buffers: Payload = []
    file = io.BytesIO()
    _PayloadPickler(file, protocol=5, buffer_callback=buffers.append).dump(value)
    return [pickle.PickleBuffer(file.getvalue()), *buffers]


def unpack(payload: Payload) -> Any:
    """Rebuild a value on top of the payload's own memory."""
    if any(isinstance(buffer, Unreceived) for buffer in payload):
        raise MemoryError("there is no room in memory for what was sent")
    return pickle.loads(payload[0], buffers=payload[1:])


class _PayloadPickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if type(value) is getattr(torch, "Tensor", None):
            from shardviz.collectives import tensors  # only now, as it loads torch

            if tensors.is_dense(value) and not vars(value):
                return tensors.reduce_tensor(value)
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
