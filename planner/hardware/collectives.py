"""The kinds of collective, and the record of one in a plan or a compiled module."""

from dataclasses import dataclass

ALL_REDUCE = "all_reduce"
ALL_GATHER = "all_gather"
REDUCE_SCATTER = "reduce_scatter"
ALL_TO_ALL = "all_to_all"
PERMUTE = "permute"
KINDS = (ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, PERMUTE)


@dataclass(frozen=True)
class Collective:
    """One collective, which runs `trips` times a step among the devices along `axes`.

    `bytes` is sized as nccl-tests sizes it: the gathered output of an all-gather, the unreduced
    input of a reduce-scatter or an all-reduce, and one device's whole send buffer otherwise.
    `source` is the user's `file:line`, or empty if it is not known.
    """

    kind: str
    axes: tuple[str, ...]
    bytes: int
    trips: int = 1
    source: str = ""
