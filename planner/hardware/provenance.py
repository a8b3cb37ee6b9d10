"""Where a profile's figures came from, and how well they predicted timings that they never saw."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from planner.hardware import fields

MEASURED = "measured"
SPECIFICATION = "specification"
EXTRAPOLATED = "extrapolated"
ORIGINS = (MEASURED, SPECIFICATION, EXTRAPOLATED)


@dataclass(frozen=True)
class Accuracy:
    """The relative error on `count` timings. `held_out` says what the fit did not see."""

    held_out: str
    count: int
    median: float
    p90: float


@dataclass(frozen=True)
class Provenance:
    """Some figures that have one origin."""

    origin: str
    source: str
    figures: Mapping[str, float]
    """Their values at the time, by names such as `links.nvlink.latency`, so that an edit shows."""
    errors: tuple[Accuracy, ...] = ()

    @classmethod
    def from_data(cls, field: str, data: Any) -> "Provenance":
        data = fields.record(field, data, ("origin", "figures"), ("source", "errors"))
        errors = fields.items(f"{field}.errors", data.get("errors", []), "tables")
        return cls(
            fields.one_of(f"{field}.origin", data["origin"], ORIGINS),
            fields.text(f"{field}.source", data.get("source", ""), empty=True),
            {
                name: fields.figure(f"{field}.figures.{name}", value, "its unit", zero=True)
                for name, value in fields.table(f"{field}.figures", data["figures"]).items()
            },
            tuple(_accuracy(f"{field}.errors[{i}]", each) for i, each in enumerate(errors)),
        )

    def to_data(self) -> dict[str, Any]:
        data = {"origin": self.origin, "source": self.source, "figures": dict(self.figures)}
        errors = [dataclasses.asdict(each) for each in self.errors]
        return data | ({"errors": errors} if errors else {})


def _accuracy(field: str, data: Any) -> Accuracy:
    data = fields.record(field, data, ("held_out", "count", "median", "p90"))
    return Accuracy(
        fields.text(f"{field}.held_out", data["held_out"]),
        fields.count(f"{field}.count", data["count"]),
        fields.figure(f"{field}.median", data["median"], "the timed value", zero=True),
        fields.figure(f"{field}.p90", data["p90"], "the timed value", zero=True),
    )
