"""PyTorch programs to trace. Each runs in any world of an even size."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

WIDTH, BATCH, TOKENS, HEAD = 32, 2, 4, 8


class MLP(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x):
        hidden = F.gelu(self.up(x))
        return self.down(hidden)


class Attention(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))

    def forward(self, x):
        q, k, v = (one(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for one in self._projections())
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))

    def _projections(self):
        return self.q, self.k, self.v


class Experts(nn.Module):
    """Every rank has one expert, and sends it an equal share of its tokens."""

    def __init__(self, width=WIDTH):
        super().__init__()
        self.router = nn.Linear(width, 1, bias=False)
        self.expert = MLP(width)

    def forward(self, x):
        tokens = x.flatten(0, 1)
        gates = self.router(tokens).sigmoid()
        tokens = (tokens * gates)[gates.flatten().argsort()]
        arrived = all_to_all_single_autograd(tokens, None, None, dist.group.WORLD)
        answers = all_to_all_single_autograd(self.expert(arrived), None, None, dist.group.WORLD)
        return x + answers.view_as(x)


class Block(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.attention, self.mlp = Attention(width), MLP(width)

    def forward(self, x):
        x = x + self.attention(x)
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, width=WIDTH, layers=2, recompute=False):
        super().__init__()
        self.layers = nn.ModuleList(Block(width) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.recompute = recompute

    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.recompute else layer(x)
        return self.norm(x).clone()  # FSDP warns of a view


MODELS = {
    "mlp": MLP,
    "attention": Attention,
    "experts": Experts,
    "transformer": Transformer,
    "recomputed": lambda: Transformer(recompute=True),
}


def split_tensors(model, mesh):
    styles = dict.fromkeys(["up", "q", "k", "v"], ColwiseParallel)
    styles |= dict.fromkeys(["down", "out"], RowwiseParallel)
    names = {name: name.rpartition(".")[2] for name, _ in model.named_modules()}
    plan = {name: styles[last]() for name, last in names.items() if last in styles}
    return parallelize_module(model, mesh, plan)


def shard_fully(model, mesh):
    for layer in getattr(model, "layers", ()):
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def parallel(model, how, tp=2):
    size = dist.get_world_size()
    if how == "data":
        return nn.parallel.DistributedDataParallel(model)
    if how == "tensor":
        return split_tensors(model, init_device_mesh("cpu", (size,), mesh_dim_names=("tp",)))
    if how == "fully_sharded":
        return shard_fully(model, init_device_mesh("cpu", (size,), mesh_dim_names=("dp",)))
    mesh = init_device_mesh("cpu", (size // tp, tp), mesh_dim_names=("dp", "tp"))
    if how == "hybrid":
        return shard_fully(model, mesh)
    return shard_fully(split_tensors(model, mesh["tp"]), mesh["dp"])


def train(model, x):
    optimizer = torch.optim.AdamW(model.parameters())
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    return loss


def batch():
    return torch.randn(BATCH, TOKENS, WIDTH, requires_grad=True)


def training_step(name, how):
    train(parallel(MODELS[name](), how), batch())


def large_step(layers, width=4096):
    """Tensor parallelism over 8 ranks, and FSDP over the rest."""
    model = parallel(Transformer(width, layers).to(torch.bfloat16), "mixed", tp=8)
    return train(model, torch.randn(1, 2048, width, dtype=torch.bfloat16)).item()
