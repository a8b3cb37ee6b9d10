"""`surface.txt` is all that is promised. A line may be added on purpose, and is never removed."""

import argparse
import ast
import dataclasses
import inspect
import re
from pathlib import Path

import planner
from planner import cli
from planner.report.page import Page
from planner.runtime.verification import Figures, Verification
from tests.docs.pages import PAGES
from tests.helpers import EAGER, abstract_mesh

PROMISED = Path(__file__).with_name("surface.txt").read_text().splitlines()
GIVEN = (planner.Planned, planner.Plan, Verification, Figures, Page)
"""Classes that users get and never construct. Only the first two have public names."""


def parameters(function):
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return str(inspect.Signature([each for each in bare if each.name != "self"]))


def members(kind, instance=None):
    names = {*vars(kind), *inspect.get_annotations(kind), *getattr(instance, "__dict__", ())}
    for name in sorted(name for name in names if not name.startswith(("_", "test_"))):
        value = getattr(kind, name, None)
        yield f"  .{name}" + (parameters(value) if callable(value) else "")


def described(name, value, instance=None):
    if inspect.ismodule(value):
        return [line for x in value.__all__ for line in described(f"{name}.{x}", vars(value)[x])]
    if not callable(value):
        return [f"{name}: {type(value).__name__}"]
    if not inspect.isclass(value):
        return [name + parameters(value)]
    if issubclass(value, BaseException):
        return [f"{name}: {value.__base__.__name__}"]
    is_made = value not in GIVEN and (dataclasses.is_dataclass(value) or "__init__" in vars(value))
    return [name + (parameters(value) if is_made else ""), *members(value, instance)]


def ray_names():
    """From the source, since Ray is an extra. Its own tests call them."""
    tree = ast.parse(Path(planner.__file__).with_name("ray").joinpath("__init__.py").read_text())
    (names,) = (each.value for each in tree.body if ast.unparse(each).startswith("__all__"))
    return [f"planner.ray.{name}" for name in ast.literal_eval(names)]


def commands(parser):
    flags = [flag for action in parser._actions for flag in action.option_strings]
    yield " ".join([parser.prog, *(flag for flag in flags if flag not in ("-h", "--help"))])
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            yield from (line for each in action.choices.values() for line in commands(each))


def surface():
    instances = {
        planner.Planned: planner.search(abs, abstract_mesh(2), profile=EAGER),
        planner.Cluster: planner.Cluster("cpu"),
        planner.backend.CostModel: planner.backend.CostModel(None),
    }
    named = {id(kind): (kind.__name__, kind) for kind in GIVEN}
    for module in planner.testing, planner.backend, planner:
        for name in module.__all__:
            value = getattr(module, name)
            named[id(value)] = f"{module.__name__}.{name}", value
    lines = [
        line
        for name, value in sorted(named.values())
        for line in described(name, value, instances.get(value) if callable(value) else None)
    ]
    lines = [re.sub(r"<function (\w+) at \w+>", r"\1", line) for line in lines]
    return [*lines, *ray_names(), *commands(cli.parser())]


def test_the_surface_neither_grows_nor_shrinks():
    assert surface() == PROMISED


def test_the_manual_names_all_of_it():
    manual = set(re.findall(r"[\w-]+", "".join(page.read_text() for page in PAGES)))
    names = [line.partition("(")[0].partition(":")[0].split(".")[-1] for line in PROMISED]
    wanted = {word for name in names for word in name.split()} - {x.__name__ for x in GIVEN}
    assert wanted - manual == set()
