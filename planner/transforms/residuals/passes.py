"""Pairs each forward pass with its backward pass, and lists what the one computes for the other.

A checkpointed layer shows as forward operations that run again, and an unchecked one as values that
the backward pass reads. Both become one thing here: a graph of `Recipe`s over value numbers, and
the numbers that the rest of the backward pass needs. Which of them to keep is then a free choice.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from planner.graph.ir import EdgeKind, Graph, Op, OpKind, Phase
from planner.graph.numbering import is_repeatable, mentions, value_numbers
from planner.rules.registry import has_rule
from planner.transforms.residuals.comparisons import tie_comparisons
from planner.transforms.residuals.pair import PassPair, Recipe

_DECISIONS = ("approx_top_k", "argmax", "argmin", "sort", "top_k")
"""A value that is computed again may be rounded otherwise, and so be ranked otherwise. These run
again only where the user's own checkpoint has them do so."""
_FORMS = ("convert_element_type", "name", "reshape", "squeeze", "transpose")


def find_pairs(graph: Graph) -> list[PassPair]:
    """Those of the whole graph, however deep in loops they lie."""
    if not any(op.phase is Phase.BACKWARD for op in graph.ops):
        return []
    numbers, by_scope = value_numbers(graph), defaultdict[int, list[int]](list)
    for index, op in enumerate(graph.ops):
        by_scope[op.scope].append(index)
    pairs = [PassPair(*each, numbers) for each in _scans(graph)]
    used = {scope for pair in pairs for scope in (pair.forward, pair.backward)}
    for scope, indices in by_scope.items():
        if scope not in used and {Phase.FORWARD, Phase.BACKWARD} <= {
            graph.ops[index].phase for index in indices
        }:
            pairs.append(PassPair(scope, scope, numbers))
    for pair in pairs:
        walk = _Walk(graph, numbers, pair)
        for scope in dict.fromkeys((pair.forward, pair.backward)):
            for index in by_scope[scope]:
                walk.visit(index)
        tie_comparisons(pair)
    return [pair for pair in pairs if pair.readers]


def _scans(graph: Graph) -> Iterator[tuple[int, int]]:
    """A backward scan belongs to the scan whose stacks it takes most of. Neither has another."""
    votes = Counter[tuple[int, int]]()
    for op in graph.ops:
        if op.kind is OpKind.SOURCE and graph.edge_kind(op) is EdgeKind.SLICED:
            stack = graph.maker(graph.at_edge(op.edge))
            if stack and graph.edge_kind(stack) is EdgeKind.STACKED and op.phase is Phase.BACKWARD:
                votes[graph.ops[graph.edge_ops[stack.edge][0]].scope, op.scope] += (
                    stack.phase is not Phase.BACKWARD
                )
    used: set[int] = set()
    for scopes, count in votes.most_common():
        if count and used.isdisjoint(scopes):
            used.update(scopes)
            yield scopes


class _Walk:
    """Fills a pair in, from its operations in program order."""

    def __init__(self, graph: Graph, numbers: Sequence[int], pair: PassPair) -> None:
        self.graph, self.numbers, self.pair = graph, numbers, pair
        self.dropped: set[int] = set()
        """The values that the `replaced` operations make."""
        self.fixed = set(graph.constants)
        """The values that follow from constants alone or, in a scan, are the same on every trip."""
        self.is_forward = False

    def visit(self, index: int) -> None:
        graph, pair, op = self.graph, self.pair, self.graph.ops[index]
        if op.kind in (OpKind.BARRIER, OpKind.REGION):
            return
        is_shared = pair.is_scanned and graph.edge_kind(op) is EdgeKind.SHARED
        if is_shared or (op.edge < 0 and self.fixed.issuperset(op.operands)):
            is_pure = op.edge >= 0 or is_repeatable(graph, op)
            self.fixed.update(op.results if is_pure else ())
            if op.edge < 0 and not pair.is_scanned:
                return  # a compiler makes masks and the like where it needs them
        if op.scope == pair.forward and (pair.is_scanned or op.phase is Phase.FORWARD):
            self.is_forward = True
            self.forward(index, op)
            self.read(index, op, only_dropped=True)
            return
        if self.is_forward and op.phase is not Phase.PLAIN and not pair.is_scanned:
            pair.walls.append(index)
            self.is_forward = False
        made = [self.numbers[value] for value in op.results]
        fetches = op.kind is OpKind.SOURCE or op.primitive == "device_put"
        if fetches and made[0] in pair.made_at and (pair.is_scanned or op.edge < 0):
            self.dropped.update(op.results)
        elif op.phase is Phase.RECOMPUTE and op.results and is_repeatable(graph, op):
            self.again(index, op)
        else:
            self.read(index, op, only_dropped=op.phase is Phase.PLAIN and not pair.is_scanned)

    def forward(self, index: int, op: Op) -> None:
        graph, pair = self.graph, self.pair
        recipe, kind = self.recipe(op), graph.edge_kind(op)
        pair.read_until.update({number: index for number in recipe.reads if number is not None})
        if op.kind is OpKind.SOURCE and kind in (EdgeKind.SHARED, EdgeKind.SLICED):
            if pair.is_scanned:
                pair.inputs[recipe.makes[0]] = op.edge
            return
        if op.kind is OpKind.SOURCE and not pair.is_scanned and kind is not EdgeKind.CARRIED:
            return
        repeats = bool(op.results) and is_repeatable(graph, op) and not _is_delicate(op)
        is_form = op.kind is OpKind.PIN or op.primitive in _FORMS
        is_weight = is_form and all(
            n not in pair.made_at or n in pair.weights for n in recipe.reads
        )
        for number, value in zip(recipe.makes, op.results, strict=True):
            if number in pair.made_at:
                continue
            pair.made_at[number], pair.types[number] = index, graph.types[value]
            pair.weights.update([number] * is_weight)
            pair.twins[number] = recipe
            if repeats:
                pair.recipes[number] = recipe
            # To stack a weight's cast would only copy it. Casts leave their loops in another way.
            if not (repeats and pair.is_scanned and (is_weight or value in self.fixed)):
                pair.keepable[number] = value

    def again(self, index: int, op: Op) -> None:
        """One of the user's own recomputations."""
        pair, recipe = self.pair, self.recipe(op)
        pair.replaced.add(index)
        self.dropped.update(op.results)
        new = [number for number in recipe.makes if number not in pair.made_at]
        if new and (found := self.as_forward(recipe)):
            twin, recipe = found
            pair.fuller[twin] = recipe
            pair.recipes.update({n: recipe for n in recipe.makes if pair.made_at.get(n) == twin})
            pairs = zip(recipe.makes, op.results, strict=True)
            pair.keepable.update({number: value for number, value in pairs if number in new})
            pair.twins.update(dict.fromkeys(new, recipe))
            place = twin
        else:
            places = (pair.made_at.get(number, 0) for number in recipe.reads if number is not None)
            place = max(places, default=0)
        for number, value in zip(recipe.makes, op.results, strict=True):
            pair.recipes.setdefault(number, recipe)
            pair.made_at.setdefault(number, place)
            pair.types[number] = self.graph.types[value]

    def as_forward(self, recipe: Recipe) -> tuple[int, Recipe] | None:
        """The forward operation that a recipe could stand in for, and the recipe as it would."""
        graph, pair, own = self.graph, self.pair, recipe.op
        for number in recipe.makes:
            if number in pair.keepable and (index := pair.made_at[number]) not in pair.fuller:
                op = graph.ops[index]
                given = {self.numbers[v]: x for v in own.operands if (x := self.outside(v)) >= 0}
                given |= {self.numbers[value]: value for value in op.operands}
                operands = tuple(given.get(self.numbers[value], -1) for value in own.operands)
                made = sorted(self.numbers[value] for value in op.results)
                gives = made == sorted(n for n in recipe.makes if n in made)
                is_fed = -1 not in operands and self.dropped.isdisjoint(operands)
                if op.primitive == own.primitive and gives and is_fed:
                    fuller = op._replace(eqn=own.eqn, operands=operands, results=own.results)
                    return index, self.recipe(fuller)
        return None

    def outside(self, value: int) -> int:
        """The constant or the value from outside the scans that a recomputation's `value` is, if
        the forward pass could read that too. Otherwise -1."""
        graph, pair = self.graph, self.pair
        while (source := graph.maker(value)) and source.kind is OpKind.PIN:
            (value,) = source.operands
        if source is None:
            return value
        if not pair.is_scanned or graph.edge_kind(source) is not EdgeKind.SHARED:
            return -1
        outer, forward = graph.at_edge(source.edge), graph.scopes[pair.forward]
        is_early = graph.producers[outer] < graph.edge_ops[forward.edges[0]][0]
        return outer if is_early and forward.parent == graph.scopes[pair.backward].parent else -1

    def recipe(self, op: Op) -> Recipe:
        graph, pair = self.graph, self.pair
        is_elsewhere = pair.is_scanned and op.scope == pair.forward
        reads = [
            self.numbers[value]
            if value not in graph.constants and (is_elsewhere or self.is_ours(value))
            else None
            for value in op.operands
        ]
        return Recipe(op, tuple(reads), tuple(self.numbers[v] for v in op.results))

    def is_ours(self, value: int) -> bool:
        """Whether the backward pass gets it from the forward pass, or by recomputation."""
        if value in self.dropped:
            return True
        maker = self.graph.maker(value)
        is_forward = maker is not None and maker.phase is Phase.FORWARD and not self.pair.is_scanned
        return is_forward and self.numbers[value] in self.pair.made_at

    def read(self, index: int, op: Op, *, only_dropped: bool) -> None:
        for position, value in enumerate(op.operands):
            if value in self.dropped if only_dropped else self.is_ours(value):
                self.pair.readers[index][position] = self.numbers[value]


def _is_delicate(op: Op) -> bool:
    """Whether it decides something, or has no known price."""
    if op.kind is OpKind.PIN:
        return False
    is_known = has_rule(op.eqn.primitive) or op.primitive == "pallas_call"
    return not is_known or mentions(op.eqn, _DECISIONS)
