"""Seeded problems, and a brute force that shares no code with the solver."""

import itertools
import math

import numpy as np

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
