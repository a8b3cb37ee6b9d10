"""Seeded problems, and reference solvers that share no code with the solver."""

import itertools
import math

import numpy as np
from scipy import optimize, sparse

from planner.solver import Edge, Problem, Usage


def random_problem(seed, *, limited=True, forbidden=0.15, max_nodes=7):
    """A tiny problem with repeated, reversed, looping and equality-like edges, at any scale."""
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 5, rng.integers(2, max_nodes + 1)).tolist()
    unit = rng.choice([1.0, 1e-9, 1e7])

    def costs(*shape):
        values = rng.integers(0, 20, shape) * unit
        return np.where(rng.random(shape) < forbidden * rng.random(), np.inf, values)

    edges = []
    for _ in range(rng.integers(0, 3 * len(sizes))):
        first, second = rng.integers(0, len(sizes), 2).tolist()
        table = costs(sizes[first], sizes[second])
        if forbidden and first != second and rng.random() < 0.12:
            partner = rng.integers(0, sizes[second], sizes[first])
            table[np.arange(sizes[second]) != partner[:, None]] = np.inf
        edges.append(Edge(first, second, table))
    usages = []
    for node in rng.integers(0, len(sizes), 2 * len(sizes)).tolist():
        start, length = rng.integers(0, 6, 2).tolist()
        usages.append(Usage(node, start, start + length, rng.integers(0, 30, sizes[node])))
    problem = Problem(tuple(costs(size) for size in sizes), tuple(edges), tuple(usages))
    if not limited:
        return problem
    peaks = [peak_of(problem, [rng.integers(size) for size in sizes]) for _ in range(4)]
    return Problem(problem.costs, problem.edges, problem.usages, min(peaks))


def cost_of(problem, choices):
    nodes = sum(costs[choice] for costs, choice in zip(problem.costs, choices, strict=True))
    return nodes + sum(e.costs[choices[e.first], choices[e.second]] for e in problem.edges)


def peak_of(problem, choices):
    held = np.zeros(max((usage.end for usage in problem.usages), default=0) + 1, np.int64)
    for usage in problem.usages:
        held[usage.start : usage.end] += usage.sizes[choices[usage.node]]
    return int(held.max())


def allowed_answers(problem):
    """Yields the cost, peak and choices of every answer that takes no forbidden choice."""
    for choices in itertools.product(*(range(len(costs)) for costs in problem.costs)):
        if (cost := cost_of(problem, choices)) < math.inf:
            yield cost, peak_of(problem, choices), choices


def optimum(problem):
    """The least cost of a valid answer, or `inf`."""
    limit = math.inf if problem.limit is None else problem.limit
    costs = (cost for cost, peak, _ in allowed_answers(problem) if peak <= limit)
    return min(costs, default=math.inf)


def assert_valid(problem, solution):
    assert math.isclose(solution.cost, cost_of(problem, solution.choices), rel_tol=1e-12)
    assert solution.cost < math.inf
    assert solution.peak == peak_of(problem, solution.choices)
    assert problem.limit is None or solution.peak <= problem.limit
    assert 0 <= solution.bound <= solution.cost


def layered_problem(layers, *, seed=0, width=5, choices=6, tightness=None):
    """Identical layers on a chain, each a clique with a hub, where memory buys speed.

    Every node holds memory from its layer's forward step to its backward step. `tightness` puts
    the limit between the least possible peak (0) and the greatest (1).
    """
    rng = np.random.default_rng(seed)
    sizes = [rng.integers(1, 1000, choices) << 20 for _ in range(width)]
    vectors = [1e-3 * rng.random(choices) + 1e-12 * (size.max() - size) for size in sizes]
    tables = {
        pair: 1e-4 * (1 + rng.random((choices, choices))) * (1 - np.eye(choices))
        for pair in itertools.combinations(range(width + 2), 2)
    }
    costs, edges, usages = [np.zeros(choices)], [], []
    for layer in range(layers):
        base = len(costs)
        costs += vectors
        edges += [Edge(base + i, base + j, t) for (i, j), t in tables.items() if j < width]
        edges.append(Edge(0, base + 1, tables[1, width]))
        if layer:
            edges.append(Edge(base - 1, base, tables[0, width + 1]))
        usages += [Usage(base + i, layer, 2 * layers - layer, sizes[i]) for i in range(width)]
    least, most = (layers * sum(int(pick(size)) for size in sizes) for pick in (min, max))
    limit = None if tightness is None else int(least + tightness * (most - least))
    return Problem(tuple(costs), tuple(edges), tuple(usages), limit)


def frustrated_problem(nodes, *, seed=0, choices=6, degree=4, limited=True):
    """A random graph with random tables, whose relaxation is far from its optimum."""
    rng = np.random.default_rng(seed)
    pairs = rng.integers(0, nodes, (degree * nodes // 2, 2)).tolist()
    edges = [Edge(i, j, rng.integers(0, 100, (choices, choices)) * 1.0) for i, j in pairs]
    usages = [
        Usage(node, start, start + nodes // 2, rng.integers(0, 100, choices))
        for node, start in enumerate(rng.integers(0, nodes, nodes).tolist())
    ]
    costs = tuple(rng.integers(0, 100, choices) * 1.0 for _ in range(nodes))
    return Problem(costs, tuple(edges), tuple(usages), 20 * nodes if limited else None)


def milp_optimum(problem):
    """The optimum by SciPy, on the whole problem, with a memory row for every step."""
    starts = np.cumsum([0, *(len(costs) for costs in problem.costs)])
    starts_y = starts[-1] + np.cumsum([0, *(edge.costs.size for edge in problem.edges)])
    costs = np.concatenate([*problem.costs, *(edge.costs.ravel() for edge in problem.edges)])
    rows = []

    def add(columns, values, low, high):
        row = np.zeros(len(costs))
        np.add.at(row, columns, values)
        rows.append((sparse.csr_array(row[None]), low, high))

    for start, end in itertools.pairwise(starts):
        add(np.arange(start, end), 1, 1, 1)
    for (first, second, table), start in zip(problem.edges, starts_y, strict=False):
        ys = start + np.arange(table.size).reshape(table.shape)
        for node, lines in (first, ys), (second, ys.T):
            for choice, line in enumerate(lines):
                add([*line, starts[node] + choice], [1] * len(line) + [-1], 0, 0)
    for step in {u.start for u in problem.usages} if problem.limit is not None else ():
        live = [u for u in problem.usages if u.start <= step < u.end]
        columns = np.concatenate([starts[u.node] + np.arange(len(u.sizes)) for u in live])
        add(columns, np.concatenate([u.sizes for u in live]) / problem.limit * 1e3, 0, 1e3)
    matrices, low, high = zip(*rows, strict=True)
    scale = 1e4 / costs.max()
    result = optimize.milp(
        costs * scale,
        constraints=optimize.LinearConstraint(sparse.vstack(matrices), low, high),
        integrality=np.arange(len(costs)) < starts[-1],
        options={"mip_rel_gap": 0},
    )
    return result.fun / scale if result.success else math.inf
