"""One training step, written for GPUs, in any mix of the kinds of parallelism."""

from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor import parallel as styles

EXPERTS = 4


class Mix(NamedTuple):
    """The sizes of the mesh's axes, and what is done along them."""

    pp: int = 1
    replicas: int = 1  # DDP alone, and HSDP with shards
    shards: int = 1
    tp: int = 1
    sequence: bool = False  # sequence parallelism, along tp
    experts: bool = False  # expert parallelism, along the shards or else the replicas
    schedule: str = "1F1B"
    width: int = 8


class Experts(nn.Module):
    """Its router starts out level, and a bias sends tokens to the experts in turn."""

    def __init__(self, width, group):
        super().__init__()
        self.router, self.expert = nn.Linear(width, EXPERTS), nn.Linear(width, width)
        self.group = group

    def forward(self, x):
        tokens, ranks = x.flatten(0, 1), self.group.size()
        turns = F.one_hot(torch.arange(len(tokens), device="cuda") % EXPERTS, EXPERTS)
        weights, chosen = (self.router(tokens).sigmoid() + 2 * turns).topk(1)
        sent = torch.bincount(chosen.flatten(), minlength=EXPERTS).view(ranks, -1).sum(1)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=self.group)
        sizes, order = (received.tolist(), sent.tolist()), chosen.flatten().argsort()
        there = functional.all_to_all_single_autograd(tokens[order], *sizes, self.group)
        back = functional.all_to_all_single_autograd(self.expert(there), *sizes[::-1], self.group)
        return (back[order.argsort()] * weights).view_as(x)


class Layer(nn.Module):
    def __init__(self, width, group):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.experts = Experts(width, group) if group else nn.Identity()

    def forward(self, x):
        return x + self.experts(self.down(F.gelu(self.up(self.norm(x)))))


def _stage(mix, mesh, layers):
    group = mesh["shards" if mix.shards > 1 else "replicas"].get_group() if mix.experts else None
    model = nn.Sequential(*(Layer(mix.width, group) for _ in range(layers))).cuda()
    for layer in model if mix.tp > 1 else ():
        layout = Shard(1) if mix.sequence else None
        plan = {
            "up": styles.ColwiseParallel(input_layouts=layout),
            "down": styles.RowwiseParallel(output_layouts=layout),
        }
        plan |= {"norm": styles.SequenceParallel()} if mix.sequence else {}
        styles.parallelize_module(layer, mesh["tp"], plan)
    if mix.shards > 1 or (mix.replicas > 1 and mix.tp > 1):
        for module in (*model, model):
            fully_shard(module, mesh=mesh[("replicas", "shards") if mix.replicas > 1 else "shards"])
    elif mix.replicas > 1:
        group = mesh["replicas"].get_group()
        return nn.parallel.DistributedDataParallel(model, device_ids=[0], process_group=group)
    return model


def train(mix):
    from torch.distributed import pipelining

    mesh = init_device_mesh("cuda", mix[:4], mesh_dim_names=mix._fields[:4])
    at, x = mesh["pp"].get_local_rank(), torch.randn(8, 4, mix.width, device="cuda")
    indices = [at, at + mix.pp] if mix.schedule == "Interleaved1F1B" and mix.pp > 1 else [at]
    parts = [_stage(mix, mesh, layers=1 + (index == 1)) for index in indices]
    optimizer = torch.optim.SGD([one for part in parts for one in part.parameters()], foreach=False)
    if mix.pp == 1:
        parts[0](x).square().mean().backward()
    else:
        count, group = mix.pp * len(parts), mesh["pp"].get_group()
        stages = [
            pipelining.PipelineStage(part, index, count, torch.device("cuda"), group=group)
            for index, part in zip(indices, parts, strict=True)
        ]
        make = pipelining.schedules.get_schedule_class(mix.schedule)
        schedule = make(stages if len(stages) > 1 else stages[0], 4, loss_fn=F.mse_loss)
        schedule.step(*[x] * (at == 0), target=x if at == mix.pp - 1 else None)
    optimizer.step()
