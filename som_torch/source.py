"""Training rows, from memory, a memory map or a stream, delivered in blocks of bounded size."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from som_torch.checks import check_finite
from som_torch.distributed import all_gather
from som_torch.functional import as_float
from som_torch.inputs import as_rows, as_sample_weight, as_tensor
from som_torch.kernels.reference import block_rows, widest

# Longer inputs are shuffled in interleaved slices, so that no permutation grows with them.
SHUFFLE_ROWS = 1 << 20
# Steps of the online rule in one call of its kernel.
PICKS = 1 << 15


class Block(NamedTuple):
    rows: Tensor
    weights: Tensor | None

    def take(self, index: Any) -> "Block":
        return Block(self.rows[index], None if self.weights is None else self.weights[index])

    def gather(self, order: Tensor) -> "Block":
        """`take` for a tensor of row numbers, at several times its speed."""
        order = order.to(self.rows.device)
        weights = None if self.weights is None else self.weights[order.to(self.weights.device)]
        return Block(self.rows.index_select(0, order), weights)


def join(blocks: list[Block]) -> Block:
    weights = [block.weights for block in blocks if block.weights is not None]
    rows = torch.cat([block.rows for block in blocks])
    return Block(rows, torch.cat(weights) if weights else None)


def random_order(count: int, generator: torch.Generator | None) -> Tensor:
    device = None if generator is None else generator.device
    return torch.randperm(count, generator=generator, device=device).cpu()


def _shuffled(count: int, size: int, generator: torch.Generator | None) -> Iterator[Tensor]:
    """The numbers below `count` in a random order, `size` at a time."""
    slices = -(-count // SHUFFLE_ROWS)
    left = torch.empty(0, dtype=torch.int64)
    for first in random_order(slices, generator).tolist():
        order = first + slices * random_order(len(range(first, count, slices)), generator)
        *whole, left = torch.cat([left, order]).split(size)
        yield from whole
    if len(left):
        yield left


def batches_of(data: Any) -> Iterable[Any] | None:
    """`data` if it is a collection of batches, or None if it is one table."""
    if hasattr(data, "__array__") or not isinstance(data, Iterable):
        return None
    if isinstance(data, list | tuple) and (not data or getattr(_first(data[0]), "ndim", 0) < 2):
        return None
    return data


def _first(batch: Any) -> Any:
    """The inputs of a batch such as ``(inputs, targets)``."""
    return batch[0] if isinstance(batch, list | tuple) and batch else batch


def batch_rows(batch: Any, features: int) -> Tensor:
    return as_rows(as_tensor(_first(batch)).detach(), features)


class Source:
    """One pass at construction checks and counts the rows and keeps an even `sample` of them."""

    def __init__(
        self, data: Any, sample_weight: Any, like: Tensor, masked: bool, sample_size: int
    ) -> None:
        self.features, self.device = like.shape[1], like.device
        self.stream = batches_of(data)
        self.table = Block(like[:0], None)
        if self.stream is None:
            rows = as_rows(as_tensor(data).detach(), self.features)
            self.table = Block(rows, as_sample_weight(sample_weight, len(rows)))
        elif isinstance(self.stream, Iterator):
            raise TypeError(
                "fit reads its data several times, and an iterator can be read once; pass a list, "
                "a DataLoader or another re-iterable"
            )
        elif sample_weight is not None:
            raise ValueError("sample_weight needs one tensor, array or DataFrame, not a stream")

        self.count = self.batch_count = 0
        stride, kept, kept_rows = 1, [self.table.take(slice(0))], 0
        for block in self._host_blocks(None, False, None):
            check_finite("x", block.rows, allow_nan=masked, first_row=self.count)
            picked = block.take(slice(-self.count % stride, None, stride))
            self.count += len(block.rows)
            self.batch_count += 1
            if block.weights is not None:
                picked = picked.take(picked.weights > 0)  # type: ignore[operator]
            kept_rows += len(picked.rows)
            kept.append(picked)
            if kept_rows > 2 * sample_size:
                thinning = 1 << (kept_rows // sample_size).bit_length() - 1
                whole = picked if len(picked.rows) == kept_rows else join(kept[1:])
                kept[1:] = [join([whole.take(slice(None, None, thinning))])]
                stride, kept_rows = stride * thinning, len(kept[1].rows)
            elif self.stream is not None:
                kept[-1] = join([picked])  # a copy, which lets the batch go
        self.sample = self._place(join(kept[1:] or kept))

    def shared_sample(self, group: Any) -> Block:
        """The samples of all processes in the group."""
        if group is None:
            return self.sample
        rows, weights = self.sample
        mine = Block(rows.cpu(), None if weights is None else weights.cpu())
        return self._place(join(all_gather(mine, group)))

    def blocks(
        self, size: int | None, shuffle: bool, generator: torch.Generator | None
    ) -> Iterator[Block]:
        """One pass, on the map's device. A stream keeps its own batches and their order."""
        blocks = self._host_blocks(size, shuffle, generator)
        return self._prefetch(blocks) if self.device.type == "cuda" else map(self._place, blocks)

    def picks(
        self, shuffle: bool, generator: torch.Generator | None
    ) -> Iterator[tuple[Tensor, Tensor | None, Tensor | None]]:
        """One pass, as rows, the order in which to take them if any, and each taken row's weight.

        A table that the kernels can read as it is saves copying its rows into their new order.
        """
        rows, weights = self.table
        as_is = rows.dtype == torch.float32 and rows.is_cpu and rows.is_contiguous()
        if shuffle and as_is and self.stream is None and self.device.type == "cpu":
            for order in _shuffled(len(rows), PICKS, generator):
                yield rows, order, None if weights is None else weights[order].cpu().double()
            return
        size = max(1, min(PICKS, 8 * PICKS // self.features))
        for block in self.blocks(size, shuffle, generator):
            yield block.rows, None, block.weights

    def _host_blocks(
        self, size: int | None, shuffle: bool, generator: torch.Generator | None
    ) -> Iterator[Block]:
        if self.stream is not None:
            for batch in self.stream:
                yield Block(batch_rows(batch, self.features), None)
            return
        count, size = len(self.table.rows), size or block_rows(self.features)
        if not shuffle:
            for start in range(0, count, size):
                yield self.table.take(slice(start, start + size))
            return
        yield from map(self.table.gather, _shuffled(count, size, generator))

    def _place(self, block: Block) -> Block:
        rows, weights = block
        if rows.dtype == torch.float64:
            rows = rows.to(widest(self.device))
        if self.device.type == "cuda" and rows.is_cpu:
            rows = rows.contiguous().pin_memory().to(self.device, non_blocking=True)
        if weights is not None:
            weights = weights.to(widest(self.device)).to(self.device)
        return Block(as_float(rows.to(self.device)), weights)

    def _prefetch(self, blocks: Iterator[Block]) -> Iterator[Block]:
        """Copy on a second stream, so that the next block travels while this one is searched."""
        copies, work = torch.cuda.Stream(self.device), torch.cuda.current_stream(self.device)
        for block in blocks:
            if not block.rows.is_cpu or block.weights is not None:
                yield self._place(block)
                continue
            with torch.cuda.stream(copies):
                block = self._place(block)
            work.wait_stream(copies)
            block.rows.record_stream(work)
            yield block
