"""The figures that were chosen by trying them on the benchmark models, each with its reason.

They change which plan is found, and how soon, but never a result. What describes hardware is in the
backends, and the solver's own parameters are in `solver`.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Budgets:
    """How hard a search tries."""

    tolerance: float = 0.005
    """A solve stops at this gap, which is far less than the cost model's own error."""
    round_tolerance: float = 0.015
    """A round that has only some of the candidates proves nothing, so it may stop sooner."""
    round_effort: float = 0.75
    """The seconds' work after which such a round does not try to close a small gap."""
    widest: float = 4e6
    """The most table entries with which three or more axes are freed at once."""
    relaxed: tuple[float, float] = (5e5, 8e6)
    """The most table entries of a relaxed problem that counts axes on the fastest of several links,
    and of one that does not."""
    gap_a_second: float = 0.025
    """Rounds end once the gap is less than this for each second's work that they have done."""
    widest_gap: float = 0.1
    """They never end for that reason at a wider gap."""
    pair_rounds: int = 6
    """Two sweeps over the pairs of three axes, or one over those of more. Others gain little."""
    worthwhile: float = 0.005
    """After freeing a pair of axes has saved this share, all other pairs are tried again."""
    overtime: float = 30.0
    """How long past its deadline a search may go on solving while it has no sound plan."""
    unsound: float = 2.5
    """On three or more axes, a plan that costs this many times the bound is not taken to be sound
    until each way to make two bundles has been tried."""
    least_seconds: float = 0.5
    """Granted to the search for the least memory, if time has run out with no plan that fits."""

    tightenings: int = 6
    """Solves in a row whose schedule may come out over the limit, each under a lower one."""
    compiles: int = 4
    """Plans that the compiler may find too large, before the leanest is taken."""
    retreats: int = 3
    """Limits to try after each of those, if the first is too low for any plan."""
    step: float = 0.03
    """The least share by which a limit is changed. A smaller change finds the same plan."""
    leap: float = 0.7
    """What is left of a limit that must bring another variant, as the compiler fits none so far."""
    gain: float = 0.01
    """The least share of a step's time that is worth another search and compile."""
    long_gain: float = 0.03
    """After a long search, the next must promise `gain` for each second's work, up to this."""

    economies: int = 3
    """Further choices of what to keep that are searched, after the first that fits."""

    pipeline_meshes: int = 2
    """The meshes and axes on which a pipeline is searched."""
    pipeline_counts: int = 3
    """The counts of microbatches that are searched on each."""

    room: tuple[float, float] = (0.02, 0.1)
    """The share of memory that must be at stake for a search that leaves more of it free: on up to
    two axes, and on more, where a search takes many rounds."""
    exact_shapes: int = 3
    """The best mesh and its runners-up are searched to the end. The rest only need a bound."""
    finalists: int = 3
    """The most meshes to compile for, if the compiler's peak makes the best one's plan slower."""
    further_axes: tuple[tuple[int, int, float], ...] = ((3, 4, 0.01), (4, 2, 0.03))
    """For each number of axes: how many meshes get a round, and the share that it must save."""


BUDGETS = Budgets()

# Memory limits

MARGIN = 0.1
"""The share of memory that is left for the error of a peak which no compiler has checked."""
REFUSED_EXCESS = 1.1
"""A refused program is taken to need this multiple of the limit, if the compiler does not say."""
PADDED_EXCESS = 1.15
"""A compiled peak this far over the prediction is put down to the padding of short rows."""
ROOM_TO_HOIST = 0.7
"""Casts stay in their loops if a perfect split would otherwise fill this share of the limit."""
ROOM_PRICE = 0.04
"""The share of a step's time that it is worth to leave all of a device's memory free."""
HOST_SHARE = 0.5
"""The share of the host's memory that a plan may fill, unless the user says otherwise."""

# Recomputation, offload and microbatches

STACK_TRAFFIC = 3.0
"""A value that a scan keeps is read or written about this many times more for that."""
UNFUSED_TRAFFIC = 2.0
"""The same outside a scan, for a value that the forward pass would otherwise never write."""
LINK_SHARE = 0.8
"""Offloading may take the host's link for this share of the forward pass's time."""
LEAST_OFFLOADED = 2**20
"""A copy of fewer bytes from one device is mostly latency."""
OFFLOAD_GAIN = 0.02
"""The least share of a step that offloading must save. Hosts are less alike than devices."""
HALVING_GAIN = 0.015
"""The least share of a step that is worth compiling a scan's body twice."""
GATHERED_SHARE = 0.25
"""Until a plan shows otherwise, gathered weights are taken to need at most this share of memory."""
CHUNK_TOKENS = 4096
"""A chunk of a loss has this many tokens on a device, to outweigh adding up its gradient."""
CHUNKS = (4, 32)
"""The fewest chunks that are worth a loop, and the most."""
MOST_MICROBATCHES = 1024
"""That a search chooses by itself."""
SPLIT_EXAMPLES = 0.1
"""The share of a step that it is taken to cost if a microbatch has fewer examples than devices."""
LET_DOWN = 0.1
"""If a plan with parts takes this share longer than was guessed, smaller parts are considered."""
FULL = 0.85
"""A plan that takes this share of the limit may have passed over quicker shardings for it."""

# Pipelines

PIPELINE_GAIN = 0.05
"""The least share of a step that a pipeline must save. It changes where the state lies."""
PIPELINE_LEAD = 0.2
"""A lead that neither more search nor the outlook's error would undo. A pipeline that has it ends
the search, and one that promises it but cannot be made is mentioned."""
TICK_TRAFFIC = 2, 14
"""The bytes that a tick moves for each weight, without and with a backward pass."""

# The ILP

ILP_EXCESS = 1.05
"""The ILP's cost can be this many times the simulator's, so a bound must pass a time by as much."""
SMALL_COPIES = 0.01
"""If all the values of one type come to less than this share of a device's even part of memory,
whether to keep their copies is not worth a choice."""
CONSTANT_WEIGHT = 100.0
"""Sending a value that depends on no argument counts this many times. It is as good as always
quicker to compute it where it is needed, and compilers fold or hoist such transfers at will."""
TIE_BREAK = 1e-5
"""All values together, fully split, cost this share of the least time: ties go to less memory."""
MOST_FINE_AXES = 4
"""On more axes, a graph of all shardings would take minutes to build and to search."""
MOST_RELAXED_AXES = 5
"""On more axes, even to list the placements of a relaxed problem takes too long."""

# Uneven splits

SLIGHT_PADDING = 1.125
"""A length that padding for all devices grows by no more than this may be split unevenly."""
WORTH_PADDING = 0.02
"""So may any other, if even splits would leave this share of a device's work to be repeated."""
LEAST_PADDED_BLOCK = 4
"""Work on fewer elements than this for each device is no reason to pad."""
WIDEST_AXIS = 64
"""An operation is taken to split evenly only if one dimension takes this many devices, or all."""
WORTH_BALANCING = 1.05
"""Devices trade queries of attention if the busiest would else work this many times as long."""

# What a program does not say

MANY_TRIPS = 100
"""The trips of a loop that has no bound: enough that no work is repeated to save a collective."""
CALLBACK_SECONDS = 1e-4
"""Stopping a device, entering Python and starting the device again."""
HOST_BANDWIDTH = 2e10
"""Bytes a second to a host, where a profile does not say: about what 16 lanes of PCIe 4 deliver."""

# What compilers do

MOST_KERNELS = 8
"""An elementwise value that more kernels read is stored, and not computed again in each."""
MOST_ROOTS = 3
"""A fused value is traced back to at most this many stored arrays, to keep the analysis linear."""
SHORT_DIMENSION = 8
"""The GPU compiler fuses a sum over this many elements into its reader, but not one over 16."""
GRADIENT_GROWTH = 8
"""A gradient this many times larger than its inputs is made late, and used up at once."""
LATENCY_BYTES = 2**16
"""A collective of no more bytes is all latency, so it gains by sharing one with its neighbours."""
STACKED_SUM_BYTES = 2**20
"""A smaller sum that a loop stacks may be reduced after it, to pay one latency for all trips."""
LEAST_COLLECTIVE_MATMUL = 1e-4
"""A product of fewer seconds is not worth cutting into parts in order to hide a collective."""
LEAST_TRIP_BYTES = 2**25
"""A trip that gathers less has its gathers combined anyway."""
OVERLAP_REACH = 8
"""A transfer runs beside at most this many products, about a layer's. More would only fill memory
where the links cannot keep up anyway."""
GATHERS_TOGETHER = 4
"""The most gathers that are taken to share a latency: weights are not all fetched at once."""

# Barriers and buckets

GUARDED_ABOVE = 0.5
"""A plan that is predicted to use this share of the limit gets barriers in its forward pass."""
EARLY_RESULT_SHARE = 0.005
"""A result that keeps less than this share of the peak alive may wait, and be sent with others."""
BUCKET_SHARE = 0.02
"""Live bytes leave buckets out, so each may take at most this share of the peak."""
