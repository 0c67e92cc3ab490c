"""A small language model in the ways that people shard one, and its memory on real ranks."""

import weakref
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.programs.torch_models import Transformer, shard_fully, split_tensors


class Sizes(NamedTuple):
    width: int = 64
    layers: int = 2
    batch: int = 4
    length: int = 32
    vocabulary: int = 512


SMALL = Sizes()


class LanguageModel(Transformer):
    def __init__(self, sizes=SMALL, recompute=False):
        super().__init__(sizes.width, sizes.layers, recompute)
        self.embedding = nn.Embedding(sizes.vocabulary, sizes.width)
        self.head = nn.Linear(sizes.width, sizes.vocabulary, bias=False)

    def forward(self, x):
        x = super().forward(self.embedding(x) if self.embedding else x)
        return self.head(x) if self.head else x


def loss_of(logits, tokens):
    return F.cross_entropy(logits.flatten(0, 1), tokens.flatten())


def prepared(dp=1, tp=1, pp=1, recompute=False, ddp=False, sizes=SMALL):
    """The model, its optimizer, and a function that takes a step."""
    mesh = init_device_mesh("cpu", (pp, dp, tp), mesh_dim_names=("pp", "dp", "tp"))
    model, stage = LanguageModel(sizes, recompute), mesh["pp"].get_local_rank()
    model.embedding = model.embedding if stage == 0 else None
    model.head = model.head if stage == pp - 1 else None
    if tp > 1:
        split_tensors(model, mesh["tp"])
    if dp > 1:
        model = (
            nn.parallel.DistributedDataParallel(model) if ddp else shard_fully(model, mesh["dp"])
        )
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.randint(sizes.vocabulary, (sizes.batch, sizes.length))
    if pp > 1:
        own = PipelineStage(model, stage, pp, torch.device("cpu"), group=mesh["pp"].get_group())
        schedule = Schedule1F1B(own, sizes.batch, loss_fn=loss_of)

    def step():
        optimizer.zero_grad()
        if pp == 1:
            loss_of(model(tokens), tokens).backward()
        elif stage == 0:
            schedule.step(tokens)
        else:
            schedule.step(target=tokens if stage == pp - 1 else None, return_outputs=False)
        optimizer.step()

    return model, optimizer, step


def train(steps=2, **setting):
    *_, step = prepared(**setting)
    for _ in range(steps):
        step()


class Census(TorchDispatchMode):
    """Adds up every storage that is alive after each op. Slow, and too simple to be wrong."""

    def __init__(self):
        super().__init__()
        self.storages, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result = func(*args, **kwargs or {})
        for one in tree_leaves(result):
            if type(one) is torch.Tensor and one.is_cpu:
                self.storages.add(one.untyped_storage())
        self.peak = max(self.peak, sum(one.nbytes() for one in self.storages))
        return result


def counted_peak(setting):
    """The most bytes that this real rank holds in its second step."""
    with Census() as census:
        *_, step = prepared(**setting)
        step()
        census.peak = 0
        step()
    return census.peak


def tracked_peak(setting):
    """The same by torch's own tracker."""
    from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker

    model, optimizer, step = prepared(**setting)
    step()
    optimizer.zero_grad()
    with FSDPMemTracker(model, optimizer) as tracker:
        step()
    return tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]
