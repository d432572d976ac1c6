"""Chooses how the class-axis kernels divide an (outer, classes, inner) array among threads.

strategy  file       a sample is
narrow    tiles.cuh  a short row, which one thread takes
columns   tiles.cuh  classes that are `inner` apart, which one thread or a strided team takes
held      rows.cuh   a row that fits in its team's registers
chunked   rows.cuh   a longer row, held a chunk at a time; all but the last are read twice
split     either     cut into segments for several blocks, and read twice
"""

from __future__ import annotations

from typing import NamedTuple

from cyloss.cuda._arguments import CONSTANTS

THREADS, HELD_PACKS = CONSTANTS["THREADS"], CONSTANTS["HELD_PACKS"]
WARP = 32
PACK_BYTES = 16
SECTOR_BYTES = 32  # the smallest transfer from global memory
THREAD_BYTES = 128  # a thread's share of a tile: enough loads in flight, yet several blocks fit
TILE_BYTES = 64 << 10  # the largest tile, so that three blocks overlap loads and arithmetic
# The most chunks whose sums one thread adds up, which keeps rounding errors within the bound.
# 16-bit distillation adds twice as many, because its chunks are half the size.
MAX_CHUNKS = 32
SHORTEST_SEGMENT = 8  # entries for each thread, when a tile is cut only to fill the GPU


class Limits(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # the most dynamic shared memory that a block can have


class Tiling(NamedTuple):
    strategy: str
    kernel: str
    blocks: int  # how many there is work for; the launch may use fewer
    shared_bytes: int
    # The fields of `Tiling` in arguments.cuh:
    tasks: int
    segments: int
    segment: int
    team: int
    team_shift: int
    inner_tiles: int = 1
    tile_outer: int = 1
    tile_inner: int = 1


def divide_up(count: int, step: int) -> int:
    return -(-count // step)


def next_power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def choose(
    shape: tuple[int, int, int],
    itemsize: int,
    limits: Limits,
    has_pitch: bool = False,
    reads_operands: bool = False,
    has_prepass: bool = False,
) -> Tiling:
    """Return the tiling for a shape, in which no length may be 0.

    `has_pitch` says that there are gaps between rows, and `reads_operands` that the kernel reads
    dense targets or class weights alongside each row.
    """
    outer, classes, inner = shape
    row_bytes = classes * itemsize
    # Rows of whole sectors would cause bank conflicts in a tile, and rows.cuh reads them well.
    is_narrow = not has_pitch and row_bytes < THREAD_BYTES and row_bytes % SECTOR_BYTES
    if inner > 1:
        return _choose_tiles(shape, itemsize, limits)
    if is_narrow:
        return _tiles(shape, itemsize, classes, 1)
    held_packs = HELD_PACKS // 2 if reads_operands or itemsize == 8 else HELD_PACKS
    # Every member repeats `finish`, which costs twice as much with a prepass: halve the team.
    member_packs = 2 * held_packs if has_prepass else held_packs
    return _choose_rows(outer, classes, PACK_BYTES // itemsize, held_packs, member_packs, limits)


def _choose_rows(
    rows: int, classes: int, pack: int, held_packs: int, member_packs: int, limits: Limits
) -> Tiling:
    """Choose a tiling for rows.cuh. Rows are split if they are very long or too few."""
    chunk = THREADS * held_packs * pack
    segments = divide_up(classes, MAX_CHUNKS * chunk)
    if 2 * rows <= limits.multiprocessors:
        segments = max(segments, min(2 * limits.multiprocessors // rows, 4 * classes // chunk))
    segment = classes if segments == 1 else pack * divide_up(classes, pack * segments)
    segments, packs = divide_up(classes, segment), segment // pack
    team = max(min(next_power_of_two(divide_up(packs, member_packs)), THREADS), 2)
    team = THREADS if segments > 1 else team  # a block for each segment
    return Tiling(
        strategy="split" if segments > 1 else "chunked" if packs > chunk // pack else "held",
        kernel="rows",
        blocks=divide_up(rows * segments * team, THREADS),
        shared_bytes=0,
        tasks=rows * segments,
        segments=segments,
        segment=segment,
        team=team,
        team_shift=team.bit_length() - 1,
    )


def _choose_tiles(shape: tuple[int, int, int], itemsize: int, limits: Limits) -> Tiling:
    """Choose a tiling for strided classes, splitting samples only if no whole tile fits."""
    outer, classes, inner = shape
    entries = THREAD_BYTES // itemsize
    # A tile holds a warp's worth of neighbouring samples if it can, and at least a sector's worth.
    usual_team = THREADS // min(next_power_of_two(inner), WARP)
    largest_team = THREADS // min(next_power_of_two(inner), SECTOR_BYTES // itemsize)
    team = min(next_power_of_two(divide_up(classes, entries)), usual_team)
    room = min(TILE_BYTES, limits.shared_bytes)
    whole = _tiles(shape, itemsize, classes, team)
    while whole.shared_bytes > room and whole.team < largest_team:
        whole = _tiles(shape, itemsize, classes, 2 * whole.team)
    # With few samples, larger teams make more tiles.
    while whole.tasks < limits.multiprocessors and whole.team < min(usual_team, classes // 4):
        whole = _tiles(shape, itemsize, classes, 2 * whole.team)
    if whole.shared_bytes <= room:
        return whole
    lines = outer * divide_up(inner, THREADS // usual_team)
    filling = classes * lines // (2 * limits.multiprocessors * usual_team)
    segment = usual_team * max(min(entries, filling), SHORTEST_SEGMENT)
    return _tiles(shape, itemsize, min(segment, classes), usual_team)


def _tiles(shape: tuple[int, int, int], itemsize: int, segment: int, team: int) -> Tiling:
    """Return the tiling for tiles.cuh with `segment` classes in a tile and this team size."""
    outer, classes, inner = shape
    slots, segments = THREADS // team, divide_up(classes, segment)
    tile_inner = min(inner, slots)
    tile_outer = min(outer, slots // tile_inner) if segments == 1 else 1
    tasks = divide_up(outer, tile_outer) * segments * divide_up(inner, tile_inner)
    is_lone_line = tile_inner == THREADS and segments == 1
    return Tiling(
        strategy="split" if segments > 1 else "columns" if inner > 1 else "narrow",
        kernel="narrow" if inner == 1 else "columns" if is_lone_line else "tiles",
        blocks=tasks,
        shared_bytes=tile_outer * segment * tile_inner * itemsize,
        tasks=tasks,
        segments=segments,
        segment=segment,
        team=team,
        team_shift=team.bit_length() - 1,
        inner_tiles=divide_up(inner, tile_inner),
        tile_outer=tile_outer,
        tile_inner=tile_inner,
    )
