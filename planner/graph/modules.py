"""What a primitive with no rule lowers to, which is all that can be known of its inside."""

import contextlib
import itertools
import math
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import jax
from jax.extend.core import JaxprEqn
from jax.extend.mlir import passmanager

from planner import compat

_NORMALISE = "builtin.module(inline,symbol-dce,canonicalize,cse)"
_DEFINITION = re.compile(r"\s*(%\w+)(:\d+)? = (.*)")
_VALUE = re.compile(r"%\w+")
_KNOWN_TEST = re.compile(r"stablehlo\.compare +(EQ|NE), (\$\d+), (\$\d+), +\w*SIGNED .* tensor<i1>")
_PRODUCT = re.compile(r"stablehlo\.(dot_general|convolution)\b.*")
_SHAPE = re.compile(r"tensor<((?:\d+x)*)")
_CONTRACTED = re.compile(r"contracting_dims = \[([\d, ]*)\]")
_KERNEL_DIMS = re.compile(r"dim_numbers = \[[^\]]*\]x\[([^\]]*)\]")


class OwnLowering:
    """An equation's modules. They are lowered once, when they are first needed."""

    def __init__(self, eqn: JaxprEqn) -> None:
        self.eqn = eqn

    @cached_property
    def modules(self) -> dict[str, str]:
        primitive = self.eqn.primitive
        params = primitive.get_bind_params(self.eqn.params)
        return lowered(self.eqn, lambda *operands: primitive.bind(*operands, **params))

    @property
    def is_plain_xla(self) -> bool:
        """Whether it lowers to XLA's own operations wherever it lowers, with no foreign call."""
        modules = {} if self.eqn.effects else self.modules
        return bool(modules) and not any("custom_call" in text for text in modules.values())

    @property
    def flops(self) -> float:
        """Of its matmuls and convolutions, each counted once, on the platform that has the most."""
        found = (map(_flops, _PRODUCT.finditer(text)) for text in self.modules.values())
        return max(map(sum, found), default=0.0)


def lowered(eqn: JaxprEqn, function: Callable[..., Any]) -> dict[str, str]:
    """By platform: the module of a function of `eqn`'s operands, with no calls and no names."""
    avals: list[Any] = [var.aval for var in eqn.invars]
    found: dict[str, str] = {}
    with eqn.ctx.manager, jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        jitted = jax.jit(lambda *operands: jax.tree.leaves(function(*operands)), keep_unused=True)
        for platform in compat.PLATFORMS:
            # It may have no lowering for a platform, and a callback has none for an absent one.
            with contextlib.suppress(Exception):
                arrays = [
                    jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in avals
                ]
                module = jitted.trace(*arrays).lower(lowering_platforms=(platform,)).compiler_ir()
                with module.context:
                    passmanager.PassManager.parse(_NORMALISE).run(module.operation)
                found[platform] = str(module)
    return found


def same_code(first: str, second: str) -> bool:
    """Whether two modules differ only in the order of constants, and in comparisons of those.

    Lineax's `impl` traces a test of a constant status code, where its lowering works it out.
    """
    constants: dict[str, str] = {}
    return first == second or list(_lines(first, constants)) == list(_lines(second, constants))


def _lines(module: str, constants: dict[str, str]) -> Iterator[str]:
    """Each line but the constants', with other values numbered in order.

    `constants` gives each constant's text its name, and gains those that it lacks.
    """
    names, numbers = dict[str, str](), itertools.count()

    def renamed(value: re.Match[str]) -> str:
        return names.get(value[0]) or names.setdefault(value[0], f"%{next(numbers)}")

    for line in module.splitlines():
        if line.lstrip().startswith("func.func"):
            names.clear()
        if not (defined := _DEFINITION.fullmatch(line)):
            yield _VALUE.sub(renamed, line)
            continue
        code = _VALUE.sub(renamed, defined[3])
        if test := _KNOWN_TEST.fullmatch(code):
            holds = (test[2] == test[3]) == (test[1] == "EQ")
            code = f"stablehlo.constant dense<{str(holds).lower()}> : tensor<i1>"
        if code.startswith("stablehlo.constant "):
            names[defined[1]] = constants.setdefault(code, f"${len(constants)}")
        else:
            names[defined[1]] = f"%{next(numbers)}"
            yield code


def _flops(product: re.Match[str]) -> float:
    """Of one line of StableHLO, which ends in the types of two operands and a result."""
    line = product.group()
    left, right, result = ([int(n) for n in x.split("x")[:-1]] for x in _SHAPE.findall(line)[-3:])
    if kernel := _KERNEL_DIMS.search(line):
        terms = [n for n, name in zip(right, kernel[1].split(", "), strict=True) if name != "o"]
    else:
        contracted = _CONTRACTED.search(line)
        terms = [left[int(d)] for d in re.findall(r"\d+", contracted[1] if contracted else "")]
    return 2.0 * math.prod(result) * math.prod(terms)
