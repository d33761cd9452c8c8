"""Images to pooled codes, one tile of patches at a time.

A patch is named by the flat position of its corner, so one feature of consecutive patches is one
contiguous run of pixels. Positions too near the right edge are computed and then left out.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from som_torch.kernels.cpu.access import load, store
from som_torch.kernels.cpu.codebook import FINE, Codebook, first_precision, fold, prepare
from som_torch.kernels.cpu.fives import five_from, five_products
from som_torch.kernels.cpu.launch import Array, allocating_piece, as_array, kernel, piece
from som_torch.kernels.cpu.memory import empty, zeros
from som_torch.kernels.cpu.simd import LANES, bits, exp, full, lowest, sqrt, total, where
from som_torch.kernels.cpu.threads import Team, current_team, divide, run_parts
from som_torch.kernels.cpu.tiles import gives_up, new_scratch, search_tile

SOFT, TRIANGLE, THRESHOLD = range(3)


class Patches(NamedTuple):
    pixels: Array
    """``(images, values)``"""
    offsets: Array
    """Where each feature lies in `pixels`, from the patch's position."""
    width: int
    row_cells: Array
    col_cells: Array
    side: int
    norm: Array
    center: Array
    projection: Array


def _lay_out(
    images: Tensor,
    cells: tuple[Tensor, Tensor, int],
    size: Sequence[int],
    stride: Sequence[int],
    norm: Sequence[float],
    center: Tensor,
    projection: Tensor | None,
) -> Patches:
    (down, across), channels = stride, images.shape[1]
    if down * across > 1:
        # One plane for each phase of the stride turns strided patches into consecutive ones.
        images = F.pad(images, (0, -images.shape[3] % across, 0, -images.shape[2] % down))
        images = images.unflatten(3, (-1, across)).unflatten(2, (-1, down))
        images = images.permute(0, 1, 3, 5, 2, 4)
    height, width = images.shape[-2:]
    channel, row, col = np.indices((channels, *size)).reshape(3, -1)
    plane = (channel * down + row % down) * across + col % across
    offsets = (plane * height + row // down) * width + col // across
    matrix = center.new_empty(0, 0) if projection is None else projection
    return Patches(
        as_array(images.flatten(1)),
        offsets,
        width,
        as_array(cells[0]),
        as_array(cells[1]),
        cells[2],
        np.array(norm, np.float32),
        as_array(center),
        as_array(matrix),
    )


@piece
def _positions(patches: Patches) -> int:
    return patches.row_cells.shape[1] * patches.width


@allocating_piece
def _scratch(patches: Patches) -> Any:
    pixels = zeros(patches.pixels.shape[1] + LANES, np.float32)
    cells = empty(_positions(patches) + LANES, np.int64)
    tile = empty((len(patches.offsets), LANES), np.float32)
    projected = empty((len(patches.projection), LANES), np.float32)
    return pixels, cells, tile, projected


@piece
def _open_image(patches: Patches, image: int, pixels: Array, cells: Array) -> int:
    """Copy the pixels, with room to read past them, and each position's cell. Returns the end."""
    source, rows, cols = patches.pixels[image], patches.row_cells[image], patches.col_cells[image]
    for index in range(len(source)):
        pixels[index] = source[index]
    cells[:] = -1
    end = 0
    for row in range(len(rows)):
        for col in range(len(cols)):
            if rows[row] >= 0 and cols[col] >= 0:
                end = row * patches.width + col + 1
                cells[end - 1] = rows[row] * patches.side + cols[col]
    return end


@piece
def _fill_tile(patches: Patches, pixels: Array, first: int, tile: Array, projected: Array) -> None:
    """The patches from position `first`, one a column, and their projection if there is one."""
    offsets, center, features = patches.offsets, patches.center, len(tile)
    if len(patches.norm):
        eps, shift, low, high = patches.norm[0], patches.norm[1], patches.norm[2], patches.norm[3]
        base = load(pixels, (first,))
        mean = variance = full(tile, 0)
        for k in range(features):
            values = load(pixels, (first + offsets[k],)) - base
            store(tile, (k, 0), values)
            mean = mean + values
        mean = mean / features
        for k in range(features):
            variance = fold(None, variance, load(tile, (k, 0)) - mean)
        variance = variance / features + eps
        gain = 1 / sqrt(where(variance == 0, 1, variance))
        for k in range(features):
            values = (load(tile, (k, 0)) - mean) * gain + shift
            store(tile, (k, 0), min(high, max(low, values)) - center[k])
    else:
        for k in range(features):
            store(tile, (k, 0), load(pixels, (first + offsets[k],)) - center[k])
    for k in range(0, len(projected), 5):
        rows = five_from(k, len(projected))
        products = five_products(tile, 0, patches.projection, rows)
        for index in range(5):
            store(projected, (rows[index], 0), products[index])


@allocating_piece
def _count_images(start: int, stop: int, patches: Patches, book: Codebook, out: Any) -> None:
    counts, failed = out
    pixels, cells, tile, projected = _scratch(patches)
    features = projected if len(projected) else tile
    scratch, saved = new_scratch(book, 1), 0
    for image in range(start, stop):
        counts[image] = 0
        for first in range(0, _open_image(patches, image, pixels, cells), LANES):
            if gives_up(book, saved, failed):
                return
            _fill_tile(patches, pixels, first, tile, projected)
            for k in range(len(features)):
                store(scratch.tile, (k, 0), load(features, (k, 0)) * book.scale - book.shift[k])
            saved += search_tile(features.T, book, scratch)
            for lane in range(LANES):
                if cells[first + lane] >= 0:
                    counts[image, cells[first + lane], int(scratch.winners[0, lane])] += 1


@kernel
def _count(team: Team, patches: Patches, weight: Array, counts: Array) -> None:
    parts = divide(team, len(counts), _positions(patches) * weight.size, 1)
    for precision in (first_precision(weight, None), FINE):
        book, failed = prepare(team, weight, None, False, precision), zeros(1, np.bool_)
        run_parts(_count_images, parts, (patches, book, (counts, failed)))
        if not failed[0]:
            return


@piece
def _pool(pooled: Array, index: Any, code: Any, maximum: bool) -> None:
    before = load(pooled, index)
    store(pooled, index, max(code, before) if maximum else code + before)


@piece
def _pool_thresholds(products: Array, threshold: float, pooled: Array, maximum: bool) -> None:
    for unit in range(0, len(products), LANES):
        product = load(products, (unit,))
        _pool(pooled, (0, unit), max(product - threshold, 0), maximum)
        _pool(pooled, (1, unit), max(-threshold - product, 0), maximum)


@piece
def _pool_triangles(squares: Array, units: int, pooled: Array, maximum: bool) -> None:
    summed = full(squares, 0)
    for unit in range(0, len(squares), LANES):
        distance = sqrt(load(squares, (unit,)))
        store(squares, (unit,), distance)
        summed = summed + where(distance < np.inf, distance, 0)
    mean = total(summed) / units
    for unit in range(0, len(squares), LANES):
        _pool(pooled, (0, unit), max(mean - load(squares, (unit,)), 0), maximum)


@piece
def _pool_soft(squares: Array, temperature: float, pooled: Array, maximum: bool) -> None:
    best, summed = full(squares, np.inf), full(squares, 0)
    for unit in range(0, len(squares), LANES):
        best = min(load(squares, (unit,)), best)
    least = lowest(best)
    for unit in range(0, len(squares), LANES):
        share = exp((least - load(squares, (unit,))) * (1 / temperature))
        store(squares, (unit,), share)
        summed = summed + share
    gain = 1 / total(summed)
    for unit in range(0, len(squares), LANES):
        _pool(pooled, (0, unit), load(squares, (unit,)) * gain, maximum)


@allocating_piece
def _encode_images(
    start: int, stop: int, patches: Patches, book: Any, rule: Any, out: Array
) -> None:
    blocks, unit_squares, units = book
    encoding, parameter, maximum = rule
    pixels, cells, tile, projected = _scratch(patches)
    features = projected if len(projected) else tile
    # One spare vector a row keeps the rows from sharing a cache set.
    products = empty((LANES, len(unit_squares) + LANES), np.float32)
    lanes = empty(LANES, np.int64)
    squares = empty(LANES, np.float32)
    spoiled = empty(out.shape[1], np.bool_)
    for image in range(start, stop):
        out[image] = 0
        spoiled[:] = False
        for first in range(0, _open_image(patches, image, pixels, cells), LANES):
            _fill_tile(patches, pixels, first, tile, projected)
            size = full(tile, 0)
            for k in range(len(features)):
                size = fold(None, size, load(features, (k, 0)))
            store(squares, (0,), size)
            finite, count = bits(size < np.inf), 0
            for lane in range(LANES):
                if cells[first + lane] >= 0:
                    spoiled[cells[first + lane]] |= not (finite >> lane) & 1
                    lanes[count] = lane
                    count += 1

            # Here units lie across the lanes, so that pooling adds whole vectors.
            by_patch = features.T
            for block in range(len(blocks)):
                for index in range(0, count, 5):
                    i = five_from(index, count)
                    five = lanes[i[0]], lanes[i[1]], lanes[i[2]], lanes[i[3]], lanes[i[4]]
                    vectors = five_products(blocks[block], 0, by_patch, five)
                    for which in range(5):
                        store(products, (five[which], block * LANES), vectors[which])

            for lane in lanes[:count]:
                row, pooled = products[lane, :-LANES], out[image, cells[first + lane]]
                if encoding == THRESHOLD:
                    _pool_thresholds(row, parameter, pooled, maximum)
                    continue
                for unit in range(0, len(row), LANES):
                    square = load(unit_squares, (unit,)) - load(row, (unit,)) * 2 + squares[lane]
                    store(row, (unit,), max(square, 0))
                if encoding == TRIANGLE:
                    _pool_triangles(row, units, pooled, maximum)
                else:
                    _pool_soft(row, parameter, pooled, maximum)
        for cell in range(len(spoiled)):
            if spoiled[cell]:
                out[image, cell] = np.nan


@kernel
def _encode(team: Team, patches: Patches, book: Any, rule: Any, out: Array) -> None:
    parts = divide(team, len(out), _positions(patches) * book[0].size, 1)
    run_parts(_encode_images, parts, (patches, book, rule, out))


def patch_counts(
    images: Tensor, row_cells: Tensor, col_cells: Tensor, side: int, weight: Tensor, *window: Any
) -> Tensor:
    patches = _lay_out(images, (row_cells, col_cells, side), *window)
    counts = images.new_empty((len(images), side * side, len(weight) + 1))
    _count(current_team(), patches, as_array(weight), as_array(counts))
    return counts


def patch_codes(
    images: Tensor, row_cells: Tensor, col_cells: Tensor, side: int, weight: Tensor, *rest: Any
) -> Tensor:
    *window, encoding, parameter, maximum = rest
    patches = _lay_out(images, (row_cells, col_cells, side), *window)
    units, spare = len(weight), -len(weight) % LANES
    blocks = F.pad(weight, (0, 0, 0, spare)).unflatten(0, (-1, LANES)).mT
    squares = F.pad(weight.square().sum(1), (0, spare), value=torch.inf)
    book = as_array(blocks), as_array(squares), units
    code = {"soft": SOFT, "triangle": TRIANGLE, "threshold": THRESHOLD}[encoding]
    pooled = images.new_empty((len(images), side * side, 1 + (code == THRESHOLD), units + spare))
    _encode(current_team(), patches, book, (code, float(parameter), maximum), as_array(pooled))
    return pooled[..., :units].flatten(2)
