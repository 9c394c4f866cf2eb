"""The host's arithmetic on the sizes of tiles and grids."""

from meshwright_kernels_gpu.tiles import Tile


def ceil_div(size: int, step: int) -> int:
    return (size + step - 1) // step


def next_power_of_two(size: int, minimum: int = 16) -> int:
    return max(minimum, 1 << (int(size) - 1).bit_length())


def row_tiling(tile: Tile, width: int) -> tuple[int, dict[str, int]]:
    """For a kernel that holds whole rows: the rows of a program, and the launch options. A wide row gets more warps."""
    columns = next_power_of_two(width)
    rows_per_program = max(1, tile.columns // columns)
    warps = min(16, tile.warps * max(1, columns // tile.columns))
    return rows_per_program, {"num_warps": warps, "num_stages": 1}
