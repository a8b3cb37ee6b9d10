"""Rewrites a graph so that its backward passes keep some values, and recompute the others."""

from collections import defaultdict
from collections.abc import Container, Sequence
from itertools import islice
from typing import NamedTuple

import jax

from planner.graph.edit import Editor
from planner.graph.ir import DataFlowEdge, EdgeKind, Graph, Op, OpKind, Phase, Type
from planner.graph.prune import prune
from planner.transforms.residuals.pair import PassPair, Recipe
from planner.transforms.residuals.segments import own_cuts, segment_of, segmented


class Keeping(NamedTuple):
    """A checkpoint policy, in the numbers of the graph's operations and values."""

    cuts: tuple[int, ...]
    """The operations at which segments start."""
    kept: tuple[int, ...]
    """Besides what cannot be computed again."""
    offloaded: tuple[int, ...] = ()
    """Kept in the host's memory."""


class _Stage(NamedTuple):
    """What a backward pass takes up from one reader on, until it comes to another segment."""

    reader: int
    recipes: list[Recipe]
    leaves: list[int]


def with_keeping(
    graph: Graph, pairs: Sequence[PassPair], keeping: Keeping
) -> tuple[Graph, dict[Recipe, int]]:
    """The new graph, and the first result of each recipe that runs in it."""
    slots, ran = _Slots(graph), dict[Recipe, int]()
    # Outer pairs go first, since a loop's own pair reads what enters its forward scan.
    for pair in sorted(pairs, key=lambda each: each.backward):
        cuts = own_cuts(graph, pair, keeping.cuts)
        ran |= _Backward(slots, segmented(pair, cuts), cuts, keeping).rewrite()
    return prune(slots.finish()), ran


class _Slots(Editor):
    """Operations can be added around any of the old ones, in any order."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.own: list[Op | None] = list(graph.ops)
        self.before, self.after = defaultdict[int, list[Op]](list), defaultdict[int, list[Op]](list)
        self.regions = {
            op.detail[0]: n for n, op in enumerate(graph.ops) if op.kind is OpKind.REGION
        }
        self.last = {op.scope: index for index, op in enumerate(graph.ops)}

    def moved(self, value: int, to_host: bool, at: Op, into: list[Op]) -> int:
        space, self.ops = jax.memory.Space.Host if to_host else jax.memory.Space.Device, into
        return self.trace(lambda x: jax.device_put(x, space), [value], at)

    def edge(self, scope: int, kind: EdgeKind, inner: Type) -> int:
        self.edges.append(DataFlowEdge(kind, inner))
        own = self.scopes[scope]
        self.scopes[scope] = own._replace(edges=(*own.edges, len(self.edges) - 1))
        return len(self.edges) - 1

    def enter(self, scope: int, kind: EdgeKind, outer: int, inner: Type) -> int:
        """What a scan's body gets of a value that it is given by a new edge."""
        at, edge, value = self.regions[scope], self.edge(scope, kind, inner), self.value(inner)
        outside, phase, context = self.graph.ops[at][3:6]
        self.before[at].append(Op(OpKind.SINK, (outer,), (), outside, phase, context, edge=edge))
        self.after[at].append(Op(OpKind.SOURCE, (), (value,), scope, phase, context, edge=edge))
        return value

    def stack(self, scope: int, value: int) -> int:
        """The stack of one of a scan's values, by a new edge."""
        inner, last = self.types[value], self.last[scope]
        edge = self.edge(scope, EdgeKind.STACKED, inner)
        outer = self.value(inner._replace(shape=(self.scopes[scope].trips, *inner.shape)))
        outside, phase, context = self.graph.ops[self.regions[scope]][3:6]
        self.after[last].append(Op(OpKind.SINK, (value,), (), scope, phase, context, edge=edge))
        source = Op(OpKind.SOURCE, (), (outer,), outside, phase, context, edge=edge)
        self.before[last + 1].append(source)
        return outer

    def finish(self) -> Graph:
        self.ops = []
        for index, op in enumerate(self.own):
            self.ops += [*self.before.get(index, ()), *[op] * bool(op), *self.after.get(index, ())]  # type: ignore[list-item]
        return super().finish()


class _Backward:
    """Rewrites one pair."""

    def __init__(self, slots: _Slots, pair: PassPair, cuts: list[int], keeping: Keeping) -> None:
        self.slots, self.graph, self.pair, self.cuts = slots, slots.graph, pair, cuts
        offloaded, kept = set(keeping.offloaded), {*keeping.kept, *keeping.offloaded}
        self.kept = {number for number, value in pair.keepable.items() if value in kept}
        self.offloaded = {number for number in self.kept if pair.keepable[number] in offloaded}
        self.at_hand: dict[int, int] = {}
        """By number: a value of the backward pass."""
        self.stacks: dict[int, int] = {}
        """By number: the stack that the forward scan makes of it anyway."""
        self.extras: dict[int, int] = {}
        """By number: a result that a forward operation gives in its `fuller` form."""
        self.ran: dict[Recipe, int] = {}

    def rewrite(self) -> dict[Recipe, int]:
        graph, pair, slots = self.graph, self.pair, self.slots
        self._survey()
        stages = {each.reader: each for each in self._stages()}
        following = dict(zip(stages, list(stages.values())[1:], strict=False))
        for index, wanted in pair.readers.items():
            op, into = graph.ops[index], slots.before[index]
            if stage := stages.get(index):
                self._open(stage, following.get(index))
            recipes, leaves = pair.closure(wanted.values(), self._is_held)
            for number in leaves:
                self._obtain(number, index)
            for recipe in recipes:
                self._run(recipe, into)
            operands = (
                self.at_hand[wanted[n]] if n in wanted else value
                for n, value in enumerate(op.operands)
            )
            slots.own[index] = op._replace(operands=tuple(operands))
        return self.ran

    def _is_held(self, number: int) -> bool:
        return number in self.at_hand or number in self.kept

    def _survey(self) -> None:
        """Notes what the loops have already, and takes the user's checkpoints out."""
        graph, pair, barriers, has_more = self.graph, self.pair, [], False
        for index, op in enumerate(graph.ops):
            kind = graph.edge_kind(op)
            if kind is EdgeKind.STACKED and op.operands and op.scope == pair.forward:
                stack = graph.ops[graph.edge_ops[op.edge][-1]]
                self.stacks[pair.numbers[op.operands[0]]] = stack.results[0]
            if op.scope != pair.backward:
                continue
            if index in pair.replaced:
                self.slots.own[index] = None
            elif op.kind is OpKind.BARRIER:
                barriers += [index] * (not op.detail)
            elif op.kind is OpKind.REGION:
                has_more |= op.phase is Phase.RECOMPUTE
            elif op.results and kind in (EdgeKind.SHARED, EdgeKind.SLICED):
                number = pair.numbers[op.results[0]]
                self.at_hand.update({} if number in pair.made_at else {number: op.results[0]})
        for index in () if has_more else barriers:  # a loop that runs again still needs its own
            self.slots.own[index] = None

    def _stages(self) -> list[_Stage]:
        pair, seen, held = self.pair, set[int](), set(self.at_hand)
        stages = [_Stage(next(iter(pair.readers)), [], [])]
        for index, wanted in pair.readers.items():
            recipes, leaves = pair.closure(wanted.values(), lambda n: n in held or n in self.kept)
            leaves = [number for number in leaves if number not in held]
            made = [number for each in recipes for number in each.makes]
            again = [n for n in made if n in pair.twins] + [
                n for n in leaves if n in self.offloaded
            ]
            segments = {segment_of(pair, self.cuts, number) for number in again}
            if not segments <= seen and (seen or not pair.is_scanned):
                stages.append(_Stage(index, [], []))
            seen |= segments
            held.update(made, leaves)
            stages[-1].recipes.extend(recipes)
            stages[-1].leaves.extend(leaves)
        return stages

    def _open(self, stage: _Stage, following: _Stage | None) -> None:
        """Keeps a compiler from starting the stage early, or merging it with the forward pass."""
        pair, types, op = self.pair, self.slots.types, self.graph.ops[stage.reader]
        is_first = stage.reader == next(iter(pair.readers))
        repeats = any(number in pair.twins for each in stage.recipes for number in each.makes)
        waiting = [*stage.leaves, *(following.leaves if following else ())] * (not pair.is_scanned)
        hosted = {
            number: self._from_forward(number)
            for number in waiting
            if number in self.offloaded and number not in self.at_hand
            if pair.made_at[number] < stage.reader  # it may be of a later forward pass
        }
        if (repeats or hosted) and not (is_first and pair.is_scanned):
            held = [*self._anchors(stage.reader), *hosted.values()]
            held += self._guarded(stage, hosted) if repeats else ()
            arrays = (v for v in held if v not in self.graph.constants and not types[v].opaque)
            barrier = Op(OpKind.BARRIER, tuple(dict.fromkeys(arrays)), (), *op[3:7], detail=False)
            self.slots.before[stage.reader].append(barrier)
        for number, value in hosted.items():  # a stage ahead, so that the copy can hide
            self.at_hand[number] = self._fetched(value, stage.reader)

    def _guarded(self, stage: _Stage, hosted: Container[int]) -> list[int]:
        """What was kept for the stage, and a weight only where a recipe reads nothing else."""
        pair, reader = self.pair, stage.reader
        own = [n for n in stage.leaves if n in pair.made_at and n not in pair.weights]
        values, covered = [self._obtain(n, reader) for n in own if n not in hosted], set(own)
        for recipe in stage.recipes:
            if covered.isdisjoint(recipe.reads) and any(n in pair.twins for n in recipe.makes):
                for number, value in zip(recipe.reads, recipe.op.operands, strict=True):
                    if number is None or (self._is_held(number) and number not in hosted):
                        values.append(value if number is None else self._obtain(number, reader))
            covered.update(recipe.makes)
        return [value for value in values if self._is_made_before(value, reader)]

    def _is_made_before(self, value: int, reader: int) -> bool:
        return value >= len(self.graph.types) or self.graph.producers[value] < reader

    def _anchors(self, reader: int) -> list[int]:
        """The reader's cotangents or, if it has none, the latest that is still to be read.

        A broadcast is passed over, since a barrier would have it written out.
        """
        graph, scope = self.graph, self.graph.ops[reader].scope

        def is_cotangent(value: int) -> bool:
            maker = graph.maker(value)
            if maker is None or maker.primitive == "broadcast_in_dim":
                return False
            is_made = maker.phase is Phase.BACKWARD and maker.scope == scope
            return is_made and self.pair.numbers[value] not in self.pair.made_at

        earlier = (value for n in range(reader - 1, -1, -1) for value in graph.ops[n].results)
        live = (v for v in earlier if graph.uses[v] and graph.uses[v][-1][0] >= reader)
        arrays = (v for v in live if graph.types[v].shape and is_cotangent(v))
        return [*filter(is_cotangent, graph.ops[reader].operands)] or [*islice(arrays, 1)]

    def _run(self, recipe: Recipe, into: list[Op]) -> None:
        op, slots = recipe.op, self.slots
        pairs = zip(recipe.reads, op.operands, strict=True)
        operands = tuple(value if n is None else self.at_hand[n] for n, value in pairs)
        results = tuple(slots.value(self.graph.types[value]) for value in op.results)
        where = {"scope": self.pair.backward, "phase": Phase.RECOMPUTE}
        into.append(op._replace(operands=operands, results=results, **where))  # type: ignore[arg-type]
        self.ran[recipe] = results[0]
        for number, value in zip(recipe.makes, results, strict=True):
            self.at_hand.setdefault(number, value)

    def _obtain(self, number: int, reader: int) -> int:
        """A value of the backward pass with what was kept, or what the forward pass was given."""
        pair, slots = self.pair, self.slots
        if number in self.at_hand:
            return self.at_hand[number]
        if number not in pair.keepable:
            edge = pair.inputs[number]
            sink = slots.own[self.graph.edge_ops[edge][0]]
            assert sink is not None
            kind, inner, _ = self.graph.edges[edge]
            value = slots.enter(pair.backward, kind, sink.operands[0], inner)
        else:
            value = self._from_forward(number)
            if pair.is_scanned:
                stack = self.stacks.get(number) if number not in self.offloaded else None
                stack = slots.stack(pair.forward, value) if stack is None else stack
                value = slots.enter(pair.backward, EdgeKind.SLICED, stack, slots.types[value])
            if number in self.offloaded:
                value = self._fetched(value, reader)
        return self.at_hand.setdefault(number, value)

    def _from_forward(self, number: int) -> int:
        """The forward pass's own value, or its copy on the host."""
        pair, slots, index = self.pair, self.slots, self.pair.made_at[number]
        value, op = pair.keepable[number], self.graph.ops[index]
        if value not in op.results:
            if number not in self.extras:
                fuller = pair.fuller[index]
                own = {pair.numbers[each]: each for each in op.results}
                for each, old in zip(fuller.makes, fuller.op.results, strict=True):
                    self.extras[each] = own.get(each) or slots.value(self.graph.types[old])
                inside = {each: self._inside(each) for each in dict.fromkeys(fuller.op.operands)}
                slots.own[index] = fuller.op._replace(
                    operands=tuple(inside[each] for each in fuller.op.operands),
                    results=tuple(self.extras[n] for n in fuller.makes),
                )
            value = self.extras[number]
        if number not in self.offloaded:
            return value
        return slots.moved(value, True, op, slots.after[index])

    def _inside(self, value: int) -> int:
        """The same value in the forward pass's own scope."""
        maker, forward = self.graph.maker(value), self.pair.forward
        if maker is None or maker.scope == forward:
            return value
        return self.slots.enter(forward, EdgeKind.SHARED, value, self.graph.types[value])

    def _fetched(self, value: int, reader: int) -> int:
        at = self.graph.ops[reader]._replace(phase=Phase.BACKWARD)
        return self.slots.moved(value, False, at, self.slots.before[reader])
