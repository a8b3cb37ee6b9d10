"""Takes what a layer computes from sums over the whole batch out of the layers' scan.

A mixture's balance loss multiplies two means over all tokens. No microbatch has those, but no
activation depends on them either. So the scan stacks the sums, and a second scan does the rest.
A backward pass that would compute them again reads them from those stacks.
"""

from collections.abc import Mapping

from planner.graph.edit import Editor, in_scope_order
from planner.graph.ir import DataFlowEdge, EdgeKind, Graph, Op, OpKind, Phase
from planner.graph.loops import NewScan, end_of, stacked
from planner.graph.numbering import is_repeatable, value_numbers
from planner.graph.prune import prune
from planner.transforms.microbatches.forms import TERM, Forms
from planner.transforms.microbatches.marks import Mark, Marks


def with_late_sums(graph: Graph, marks: Marks, scans: Mapping[int, Forms]) -> Graph:
    """With one of the `scans` mended, or `graph` itself if there is none to mend in this way."""
    blocked = {region: forms for region, forms in scans.items() if forms.blockers}
    for region, forms in blocked.items():
        if pairs := _made_again(graph, marks, region, forms, [n for n in scans if n < region]):
            return _with_kept(graph, region, pairs)
    for region, forms in blocked.items():
        if late := _late(graph, marks, graph.ops[region].detail[0], forms):
            return _with_second_scan(graph, region, late)
    return graph


def _made_again(
    graph: Graph, marks: Marks, region: int, forms: Forms, earlier: list[int]
) -> dict[int, int]:
    """By each sum that a backward scan computes again: the same value of a forward scan."""
    scope, outside = graph.ops[region].detail[0], graph.ops[region].scope
    ops = (graph.ops[index] for index in forms.wants if index in marks.ops)
    again = (op for op in ops if op.phase is Phase.RECOMPUTE and op.primitive and op.scope == scope)
    if not (sums := [value for op in again for value in op.results if forms.values[value] is TERM]):
        return {}
    scopes = {graph.ops[n].detail[0] for n in earlier if graph.ops[n].scope == outside}
    numbers = value_numbers(graph)
    twins = {numbers[v]: v for op in graph.ops if op.scope in scopes for v in op.results}
    return {value: twins[numbers[value]] for value in sums if numbers[value] in twins}


def _with_kept(graph: Graph, region: int, pairs: Mapping[int, int]) -> Graph:
    editor, at = Editor(graph), graph.ops[region]
    last, stacks = {op.scope: index for index, op in enumerate(graph.ops)}, dict[int, int]()
    for index, op in editor:
        sources = []
        for value, twin in pairs.items() if index == region else ():
            edge = _new_edge(editor, at.detail[0], EdgeKind.SLICED, twin)
            editor.add(end_of(edge, OpKind.SINK, stacks[twin], at))
            editor.rename(value, new := editor.value(graph.types[twin]))
            sources.append(end_of(edge, OpKind.SOURCE, new, at._replace(scope=at.detail[0])))
        editor.ops += [op, *sources]
        if index == last[op.scope]:
            own = [v for v in pairs.values() if graph.ops[graph.producers[v]].scope == op.scope]
            stacks |= _stacked(editor, own, op)
    return prune(editor.finish())


def _late(graph: Graph, marks: Marks, scope: int, forms: Forms) -> set[int]:
    """The blockers and all that follows from them, if none of that touches an example."""
    late, pending = set[int](), list(forms.blockers)
    while pending:
        if (index := pending.pop()) in late:
            continue
        late.add(index)
        op = graph.ops[index]
        if index in marks.ops or any(isinstance(forms.values.get(v), Mark) for v in op.operands):
            return set()
        if op.edge in graph.scopes[scope].edges:
            pending += graph.edge_ops[op.edge]
        elif op.scope != scope or not is_repeatable(graph, op):
            return set()
        if op.scope == scope:
            pending += [user for value in op.results for user, _ in graph.uses[value]]
    return late


def _with_second_scan(graph: Graph, region: int, late: set[int]) -> Graph:
    editor, at = Editor(graph), graph.ops[region]
    scope, ops = at.detail[0], [graph.ops[index] for index in sorted(late)]
    inside = [op for op in ops if op.scope == scope]
    made = {value for op in inside for value in op.results}
    read = dict.fromkeys(v for op in inside for v in op.operands if v not in graph.constants)
    last = max(index for index, op in enumerate(graph.ops) if op.scope == scope)
    end = max(n for edge in graph.scopes[scope].edges for n in graph.edge_ops[edge])
    stacks: dict[int, int] = {}
    for index, op in editor:
        if op.kind is OpKind.BARRIER:
            op = op._replace(operands=tuple(value for value in op.operands if value not in made))
        editor.ops += [op] * (index not in late)
        if index == last:
            stacks = _stacked(editor, [value for value in read if value not in made], op)
        if index == end:
            second = NewScan(editor, at, at.eqn, graph.scopes[scope].trips)
            _fill(second, graph, inside, {v: second.slice(each) for v, each in stacks.items()})
    return in_scope_order(prune(editor.finish()))


def _fill(scan: NewScan, graph: Graph, ops: list[Op], given: dict[int, int]) -> None:
    """Adds a scan that runs `ops`, whose results stand for the old scan's from then on."""
    editor, body, carries = scan.editor, [], {}
    edges = (op.edge for op in ops if graph.edge_kind(op) is EdgeKind.CARRIED)
    for edge in dict.fromkeys(edges):
        carries[edge] = scan.carry(editor.current(graph.at_edge(edge)))
    for op in ops:
        operands = tuple(given.get(value, value) for value in op.operands)
        if op.kind is OpKind.SOURCE:
            given[op.results[0]] = carries[op.edge]
        elif op.kind is OpKind.SINK:
            (outer,) = graph.ops[graph.edge_ops[op.edge][-1]].results
            is_carry = op.edge in carries
            new = (
                scan.hand_on(carries[op.edge], operands[0]) if is_carry else scan.stack(operands[0])
            )
            editor.rename(outer, new)
        else:
            body.append(op._replace(operands=operands, scope=scan.scope))
    editor.ops += scan.around(body)


def _stacked(editor: Editor, values: list[int], last: Op) -> dict[int, int]:
    """Makes a scan stack these values too, once its body's `last` operation has been added."""
    scope, stacks = editor.scopes[last.scope], {}
    edges = {v: _new_edge(editor, last.scope, EdgeKind.STACKED, v) for v in dict.fromkeys(values)}
    editor.ops += [end_of(edge, OpKind.SINK, value, last) for value, edge in edges.items()]
    for value, edge in edges.items():
        stacks[value] = editor.value(stacked(editor.types[value], scope.trips))
        editor.add(end_of(edge, OpKind.SOURCE, stacks[value], last._replace(scope=scope.parent)))
    return stacks


def _new_edge(editor: Editor, scope: int, kind: EdgeKind, like: int) -> int:
    editor.edges.append(DataFlowEdge(kind, editor.types[like]))
    own = editor.scopes[scope]
    editor.scopes[scope] = own._replace(edges=(*own.edges, len(editor.edges) - 1))
    return len(editor.edges) - 1
