"""The few collectives that maps need. A group of None means this process alone."""

from typing import Any

import torch.distributed as dist
from torch import Tensor


def active_group(sync: bool, process_group: Any = None) -> Any:
    """The group to exchange totals with, if `sync` is set and there is more than one process."""
    if not (sync and dist.is_available() and dist.is_initialized()):
        return None
    group = dist.group.WORLD if process_group is None else process_group
    return group if dist.get_world_size(group) > 1 else None


def all_sum(tensor: Tensor, group: Any) -> Tensor:
    """The sum over the group; may overwrite `tensor`."""
    if group is not None:
        tensor = tensor.contiguous()
        dist.all_reduce(tensor, group=group)
    return tensor


def all_gather(value: Any, group: Any) -> list[Any]:
    """Every process's small Python value, in rank order."""
    if group is None:
        return [value]
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group=group)
    return values


def from_first(tensor: Tensor, group: Any) -> Tensor:
    """The first process's tensor; may overwrite `tensor`."""
    if group is not None:
        tensor = tensor.contiguous()
        dist.broadcast(tensor, dist.get_global_rank(group, 0), group=group)
    return tensor
