"""What a process group is made of. `None` is the default group, or else a world of one."""

import torch
import torch.distributed as dist

from shardviz.errors import InputError

Group = dist.ProcessGroup | None

CPU = torch.device("cpu")
_rank_device = CPU


def use_device(device: torch.device | str) -> None:
    """Say where this rank keeps its data. A gloo group cannot tell that it shares a GPU."""
    global _rank_device
    _rank_device = torch.device(device)


def rank_device() -> torch.device:
    """What `use_device` last said, or else the CPU."""
    return _rank_device


def _alone(group: Group) -> bool:
    return group is None and not dist.is_initialized()


def rank_and_size(group: Group = None) -> tuple[int, int]:
    """This process's rank within the group, and the group's size."""
    if _alone(group):
        return 0, 1
    if group is None:
        return dist.get_rank(), dist.get_world_size()
    if isinstance(group, dist.ProcessGroup):
        return group.rank(), group.size()
    if group is dist.GroupMember.NON_GROUP_MEMBER:
        raise InputError("This rank is not in the group. Call this on the group's members only.")
    raise InputError(
        f"group={group!r} is not a ProcessGroup. Pass one from torch.distributed.new_group() "
        "or DeviceMesh.get_group(), or None for all ranks."
    )


def current_gpu() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


def group_device(group: Group = None) -> torch.device:
    """Where this rank's data should live."""
    if not _alone(group) and "nccl" in dist.get_backend_config(group):
        return current_gpu()
    return _rank_device


def wire_device(group: Group, wanted: torch.device = CPU) -> torch.device:
    """`wanted` if the group's backend carries tensors from there, else a device that it does."""
    carried = dist.get_backend_config(group)  # such as "cpu:gloo,cuda:nccl"
    if f"{wanted.type}:" in carried:
        return wanted
    return CPU if "cpu:" in carried else current_gpu()
