"""Works out how code that runs on one part of a batch holds each value, and what stops it."""

from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

import jax.numpy as jnp

from planner.graph.ir import EdgeKind, Graph, Op, OpKind
from planner.graph.numbering import is_repeatable
from planner.transforms.microbatches.marks import Mark, Marks


class Term(Enum):
    TERM = auto()
    """One part's term of a sum over all parts."""


TERM = Term.TERM
Form = Mark | Term | None
"""How the loop holds a value: a part of it, a term of it, or all of it."""

_LINEAR = """
    add add_any broadcast_in_dim concatenate copy name neg pad reduce_sum reshape rev slice split
    squeeze stack stop_gradient sub transpose unstack
"""
BILINEAR = ("conv_general_dilated", "dot_general", "mul")


class Forms(NamedTuple):
    values: dict[int, Form]
    wants: dict[int, tuple[Form, ...]]
    """By operation: the forms of its operands."""
    blockers: list[int]
    """The operations that need all parts at once, or that may only run once."""


def forms_of(graph: Graph, marks: Marks, ops: Sequence[int]) -> Forms:
    """For one operation, or for a region with all that belongs to it."""
    terms: set[int] = set()
    while True:
        count, found = len(terms), Forms({}, {}, [])
        for index in ops:
            if not assign(graph, marks, index, *found[:2], terms) or acts(graph, index):
                found.blockers.append(index)
        if len(terms) == count:
            return found


def acts(graph: Graph, index: int) -> bool:
    """Whether an operation does more than compute its results."""
    op = graph.ops[index]
    is_plain = op.kind is not OpKind.PRIMITIVE or is_repeatable(graph, op)
    return not is_plain and (op.primitive != "device_put" or bool(op.eqn.effects))


def assign(
    graph: Graph,
    every: Marks,
    index: int,
    forms: dict[int, Form],
    wants: dict[int, tuple[Form, ...]],
    terms: set[int],
) -> bool:
    """Notes the forms that an operation wants and makes, and says whether it can have those.

    A whole value can be had in any form. Any other is of use only as it is. `terms` has the edges
    that carry terms, and may grow.
    """
    op, marks = graph.ops[index], every.ops.get(index)
    given = [forms.get(value) for value in op.operands]
    wanted: list[Form] = [None] * len(given)
    made: Sequence[Form] = [None] * len(op.results)
    if op.kind is OpKind.BARRIER:
        wanted = given
    elif marks:
        wanted, made = list(marks.operands), [each or TERM for each in marks.results]
        if op.primitive == "scatter-add" and TERM in made:
            wanted[0] = TERM
    elif op.edge >= 0:
        kind, inner, _ = graph.edges[op.edge]
        if kind is EdgeKind.CONTROL and inner.shape:
            return False  # a loop under `vmap`, whose predicate lines up with all its carries
        if TERM in given and kind is not EdgeKind.CONTROL:
            terms.add(op.edge)
        if op.edge in terms:
            wanted, made = [TERM] * len(wanted), [TERM] * len(made)
    elif TERM in given:
        for position in linear_in(graph, op, [each is TERM for each in given]):
            wanted[position], made = TERM, [TERM] * len(made)
    wants[index] = tuple(wanted)
    forms.update(zip(op.results, made, strict=True))
    return all(has in (None, wants) for has, wants in zip(given, wanted, strict=True))


def linear_in(graph: Graph, op: Op, is_term: Sequence[bool]) -> tuple[int, ...]:
    """The operands that must be terms for the results to be. Empty if these cannot be terms."""
    name, every = op.primitive, tuple(range(len(op.operands)))
    found: tuple[int, ...] = ()
    if op.kind is OpKind.PIN or name in _LINEAR.split():
        found = every
    elif name == "reduce_precision":  # each term would be rounded on its own, as to bfloat16
        found = every * (
            op.eqn.params["exponent_bits"] >= 8 and op.eqn.params["mantissa_bits"] >= 7
        )
    elif name == "convert_element_type":
        kinds = [graph.types[value].dtype for value in op.operands + op.results]
        is_wide = kinds[1] == jnp.bfloat16 or kinds[1].itemsize >= max(4, kinds[0].itemsize)
        found = every * (is_wide and all(jnp.issubdtype(each, jnp.floating) for each in kinds))
    elif name in BILINEAR:
        found = (is_term.index(True),)
    elif name == "select_n":
        found = every[1:]
    elif name == "dynamic_slice" or name == "div":
        found = (0,) * jnp.issubdtype(graph.types[op.results[0]].dtype, jnp.inexact)
    elif name in ("dynamic_update_slice", "scatter-add"):
        found = (0, 1 + (name == "scatter-add"))
    return found if all(n in found for n in every if is_term[n]) else ()


def units_of(graph: Graph, scope: int) -> Iterator[tuple[int, int]]:
    """Each operation of a scope and of its regions, after the number of its *unit*.

    That is its own index, or for all that belongs to a region, the index of that region.
    """
    regions = [op.detail for op in graph.ops if op.kind is OpKind.REGION and op.scope == scope]
    root = {inner: scopes[0] for scopes in regions for inner in scopes}
    edges = {edge: scopes[0] for scopes in regions for edge in graph.scopes[scopes[0]].edges}
    for number, each in enumerate(graph.scopes):
        if each.parent in root:
            root[number] = root[each.parent]
    starts = {op.detail[0]: n for n, op in enumerate(graph.ops) if op.kind is OpKind.REGION}
    for index, op in enumerate(graph.ops):
        if op.scope in root:
            yield starts[root[op.scope]], index
        elif op.scope == scope:
            yield starts[edges[op.edge]] if op.edge in edges else index, index
