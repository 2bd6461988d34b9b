"""The linear maps around the matrix products of a coarse convolution, as tables along one axis.

`fallback.py` derives the arithmetic. Each map converts between a feature map and *packed* matrices, which are the
operands or results of `torch.bmm`: one `(batch, cells, channels)` tensor for each inner dimension of the products.

    "differences"   the input's differences from the middle of each cell
    "taps"          the weight's taps and their sums; the weight is treated as a map with one 3×3 cell per sample
    "sums"          the output, in which each position is its own product plus the products of the middle
"""

from functools import cache
from itertools import product
from typing import NamedTuple

# By number of output positions, the terms (output position, input position, taps). Input positions start in the
# previous cell and end in the next one.
TERMS = {
    3: [(0, 0, [0]), (1, 1, [0, 1, 2]), (2, 2, [2])],
    5: [(0, 0, [0]), (0, 1, [1]), (1, 1, [0]), (2, 2, [0, 1, 2]), (3, 3, [2]), (4, 3, [1]), (4, 4, [2])],
}

type Table = tuple[tuple[int, ...], ...]


class Transform(NamedTuple):
    cell_size: int  # of the feature map
    groups: Table  # for each packed tensor: its batch size, and the number of terms along its channels
    entry_count: int  # packed values along one side of a cell
    packing: Table  # for each entry, in row-major order: group, batch index, term index, term count
    sources: Table  # (cell offset, index) of each value that one cell reads
    matrix: Table  # the coefficient of each source in each output


def _get_coefficients(kind: str, output_size: int) -> tuple[int, list[int], dict[tuple[int, int, int], int]]:
    """Return the map's cell size, each entry's output position, and {(entry, cell offset, position): coefficient}."""
    count = output_size | 1  # an even output size omits the middle, whose product is still needed
    terms, middle = TERMS[count], count // 2
    if kind == "sums":
        entries = [entry for entry in range(count) if entry != middle or output_size == count]
        keys = [(entry, 0, position) for position, own in enumerate(entries) for entry in (own, middle)]
        return output_size, list(range(count)), dict.fromkeys(keys, 1)
    cell_size = 3 if kind == "taps" else count - 2
    coefficients: dict[tuple[int, int, int], int] = {}
    for entry, (_, source, taps) in enumerate(terms):
        if kind == "taps":
            coefficients |= {(entry, 0, tap): 1 for tap in taps}
        else:
            coefficients[entry, 0, cell_size // 2] = -1
            coefficients[entry, *divmod(source - 1, cell_size)] = 1  # replaces the -1 for the middle itself
    return cell_size, [position for position, _, _ in terms], coefficients


@cache
def get_transform(kind: str, output_size: int, to_packed: bool) -> Transform:
    """Return the tables from a feature map to packed matrices or, if not `to_packed`, those of the transpose."""
    cell_size, positions, coefficients = _get_coefficients(kind, output_size)
    term_counts = [[term[0] for term in TERMS[output_size | 1]].count(p) for p in range(output_size | 1)]
    batches: dict[int, list[tuple[int, int]]] = {}  # products are batched by their inner dimension
    for row, column in sorted(
        product(range(len(term_counts)), repeat=2), key=lambda p: term_counts[p[0]] * term_counts[p[1]]
    ):
        batches.setdefault(term_counts[row] * term_counts[column], []).append((row, column))

    def locate_entry(i: int, j: int) -> tuple[int, ...]:
        row, column = positions[i], positions[j]
        inner = term_counts[row] * term_counts[column]
        term = (i - positions.index(row)) * positions.count(column) + j - positions.index(column)
        return list(batches).index(inner), batches[inner].index((row, column)), term, 1 if kind == "sums" else inner

    if not to_packed:
        coefficients = {(position, -offset, entry): value for (entry, offset, position), value in coefficients.items()}
    entries, sources = range(len(positions)), sorted({key[1:] for key in coefficients})
    outputs = entries if to_packed else range(cell_size)
    return Transform(
        cell_size,
        tuple((len(batch), 1 if kind == "sums" else inner) for inner, batch in batches.items()),
        len(entries),
        tuple(locate_entry(i, j) for i in entries for j in entries),
        tuple(sources),
        tuple(tuple(coefficients.get((output, *source), 0) for source in sources) for output in outputs),
    )
