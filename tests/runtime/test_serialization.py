import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shardviz.runtime.transport.serialization import pack, unpack

DTYPES = [torch.bool, torch.int16, torch.int64, torch.bfloat16, torch.float64, torch.complex64]


def echo(cluster, value):
    return cluster.map(lambda item: item, [None, value, None, None])[1]


@given(
    st.sampled_from(DTYPES),
    st.lists(st.sampled_from([0, 1, 3, 40]), max_size=3),
    st.sampled_from(["whole", "turned", "strided", "expanded", "conjugate"]),
)
def test_tensors_come_back_exactly(_four_ranks, dtype, shape, layout):
    tensor = (torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 9).to(dtype)
    tensor = {
        "whole": tensor,
        "turned": tensor.permute(tuple(reversed(range(tensor.ndim)))),
        "strided": tensor[1::2] if shape else tensor,
        "expanded": tensor.expand(2, *shape),
        "conjugate": (tensor * 1j).conj() if dtype.is_complex else tensor,
    }[layout]
    back = echo(_four_ranks, tensor)
    assert back.dtype == dtype and torch.equal(back, tensor)


def test_other_values_come_back_exactly(cluster):
    model = torch.nn.Linear(300, 300)
    frame = pd.DataFrame({"id": np.arange(50_000, dtype=np.uint64), "name": "é"})
    sparse, array = torch.eye(3).to_sparse(), np.asfortranarray(np.eye(200))
    back = echo(cluster, [model, frame, sparse, array, model(torch.ones(300))])
    assert isinstance(back[0].weight, torch.nn.Parameter) and back[0].weight.requires_grad
    assert torch.equal(back[0](torch.ones(300)), back[4])
    pd.testing.assert_frame_equal(back[1], frame)
    assert back[2].is_sparse and torch.equal(back[2].to_dense(), torch.eye(3))
    np.testing.assert_array_equal(back[3], array)


@pytest.mark.parametrize("size", [4, 100_000])
def test_a_tensor_that_has_arrived_is_an_ordinary_one(cluster, size):
    def use(tensor):
        tensor += 1
        tensor.share_memory_()
        return int(tensor.sum())

    original = torch.zeros(size)
    assert cluster.run(use, original) == [size] * 4
    assert not original.any()


def test_packing_copies_no_memory_and_sends_only_a_views_elements():
    whole = torch.arange(1_000_000)
    payload = pack({"part": whole[1000:2000], "array": whole.numpy()})
    assert [buffer.raw().nbytes for buffer in payload[1:]] == [8000, 8_000_000]
    rebuilt = unpack(payload)
    assert rebuilt["part"].data_ptr() == whole[1000:].data_ptr()
    assert np.shares_memory(rebuilt["array"], whole.numpy())


def test_a_large_tensor_is_held_once_on_each_side(cluster):
    tensor = torch.ones(10_000_000)
    cluster.run(tracemalloc.start)
    tracemalloc.start()
    try:
        on_ranks = cluster.run(lambda _: tracemalloc.get_traced_memory()[1], tensor)
        sending = tracemalloc.get_traced_memory()[1]
        back = echo(cluster, tensor)
        receiving = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        cluster.run(tracemalloc.stop)
    assert torch.equal(back, tensor) and sending < 0.1 * tensor.nbytes
    assert all(1 <= peak / tensor.nbytes < 1.1 for peak in [*on_ranks, receiving])
