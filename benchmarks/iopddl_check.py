"""Checks an answer to an IOPDDL problem in exact integers, sharing no code with the solver.

    planner solve FILE | python -m benchmarks.iopddl_check FILE

prints the answer's cost, or says what is wrong with it and exits with status 1.
"""

import gzip
import json
import sys
from collections import Counter
from pathlib import Path

FORBIDDEN = 10**18


class InvalidAnswer(Exception):
    """The answer breaks a rule of the contest."""


def check(path: Path, answer: list[int]) -> int:
    """Returns the cost of a valid answer."""
    data = path.read_bytes()
    problem = json.loads(gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data)["problem"]
    nodes, edges = problem["nodes"], problem["edges"]
    if len(answer) != len(nodes["costs"]):
        raise InvalidAnswer(f"{len(answer)} strategies for {len(nodes['costs'])} nodes")
    paid = []
    for node, (costs, strategy) in enumerate(zip(nodes["costs"], answer, strict=True)):
        if not 0 <= strategy < len(costs):
            raise InvalidAnswer(f"node {node} has no strategy {strategy}")
        paid.append(costs[strategy])
    for (first, second), costs in zip(edges["nodes"], edges["costs"], strict=True):
        paid.append(costs[answer[first] * len(nodes["costs"][second]) + answer[second]])
    if max(paid, default=0) >= FORBIDDEN:
        raise InvalidAnswer("it takes a forbidden strategy or pair")

    changes: Counter[int] = Counter()
    for (start, end), usages, strategy in zip(
        nodes["intervals"], nodes["usages"], answer, strict=True
    ):
        if start < end:
            changes[start] += usages[strategy]
            changes[end] -= usages[strategy]
    held, limit = 0, problem.get("usage_limit")
    for time in sorted(changes):
        held += changes[time]
        if limit is not None and held > limit:
            raise InvalidAnswer(f"it uses {held} at time {time}, over the limit of {limit}")
    return sum(paid)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    try:
        print(check(Path(sys.argv[1]), json.loads(sys.stdin.read().splitlines()[-1])))
    except InvalidAnswer as error:
        sys.exit(f"Invalid answer: {error}.")
