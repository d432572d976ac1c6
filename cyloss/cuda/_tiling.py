"""Chooses how the kernels in class_axis.cuh cut up an (outer, classes, inner) array.

strategy    a team is               a tile is
narrow      part of a warp          many whole rows
medium      up to 256 threads       a few whole rows, or one
wide        up to 1024 threads      one row, in up to all of the shared memory
columns     threads of many warps   every class of 32 or more neighbouring samples
split       any of those            a segment of the classes; the input is read twice
"""

from __future__ import annotations

from typing import NamedTuple

WARP = 32
THREADS = 256
MAX_THREADS = 1024
THREAD_BYTES = 128  # of a tile for each thread: enough in flight, with several blocks resident
MAX_TERMS = 128  # that one thread adds up, before rounding errors grow past the bound
SHORTEST_SEGMENT = 8  # entries for each thread, when segments are cut only to fill the GPU


class Limits(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # dynamic, for one block
    memory: int


class Tiling(NamedTuple):
    strategy: str
    threads: int
    shared_bytes: int
    # The fields of `Tiling` in arguments.cuh:
    outer_tiles: int
    segments: int
    inner_tiles: int
    tile_outer: int
    segment: int
    tile_inner: int
    team: int
    team_stride: int
    class_pitch: int
    skew: int
    target_offset: int

    @property
    def tiles(self) -> int:
        return self.outer_tiles * self.segments * self.inner_tiles


def divide_up(count: int, step: int) -> int:
    return -(-count // step)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def _tiling(
    shape: tuple[int, int, int], itemsizes: tuple[int, int], segment: int, team: int, threads: int
) -> Tiling:
    outer, classes, inner = shape
    slots, segments = threads // team, divide_up(classes, segment)
    tile_inner = min(inner, slots)
    tile_outer = min(outer, slots // tile_inner) if segments == 1 else 1
    # Lines keep their alignment in shared memory if the two pitches agree modulo 16.
    pitch = tile_inner + (inner - tile_inner) % 16
    # One spare 16 bytes, since the copy begins as misaligned as the original.
    x_bytes, target_bytes = (
        16 * divide_up(tile_outer * segment * pitch * size, 16) + 16 if size else 0
        for size in itemsizes
    )
    columns = inner >= WARP
    rows = "narrow" if team < WARP else "medium" if team <= THREADS else "wide"
    collides = inner == 1 and team < WARP and segments == 1 and classes % (2 * team) == 0
    return Tiling(
        strategy="split" if segments > 1 else "columns" if columns else rows,
        threads=threads,
        shared_bytes=x_bytes + target_bytes,
        outer_tiles=divide_up(outer, tile_outer),
        segments=segments,
        inner_tiles=divide_up(inner, tile_inner),
        tile_outer=tile_outer,
        segment=segment,
        tile_inner=tile_inner,
        team=team,
        team_stride=slots if columns else 1,
        class_pitch=pitch,
        skew=team if collides else 0,
        target_offset=x_bytes,
    )


def choose(
    shape: tuple[int, int, int],
    itemsizes: tuple[int, int],
    limits: Limits,
    max_threads: int = MAX_THREADS,
) -> Tiling:
    """`itemsizes` are the prediction's and the dense target's, or 0. No length may be 0."""
    _, classes, inner = shape
    neighbours = min(
        power_of_two(inner), WARP
    )  # samples that a tile must hold, to read whole lines
    entries = max(THREAD_BYTES // sum(itemsizes), 8)
    small_team = THREADS // neighbours
    team = min(power_of_two(divide_up(classes, entries)), max_threads // neighbours)
    whole = _tiling(shape, itemsizes, classes, team, max(THREADS, team * neighbours))
    # With few rows, larger teams make more tiles.
    while whole.tiles < limits.multiprocessors and whole.team < min(small_team, classes // 4):
        whole = _tiling(shape, itemsizes, classes, 2 * whole.team, THREADS)
    fits = whole.shared_bytes <= limits.shared_bytes and classes <= whole.team * MAX_TERMS
    if fits and (whole.threads == THREADS or 2 * whole.tiles > limits.multiprocessors):
        return whole
    rows = shape[0] * divide_up(inner, neighbours)
    filling = classes * rows // (2 * limits.multiprocessors * small_team)
    segment = small_team * max(min(entries, filling), SHORTEST_SEGMENT)
    return _tiling(shape, itemsizes, min(segment, classes), small_team, THREADS)
