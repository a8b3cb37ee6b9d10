"""A run's decoder: its sizes, and its weights with the names of their dimensions."""

from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.runs.rows import Run


class Weight(NamedTuple):
    shape: tuple[int, ...]
    names: str


class Unstated(NamedTuple):
    """What the table's columns do not hold, from the models' own configurations."""

    windows: tuple[int | None, ...] = (None,)
    """The sliding window of each layer in a block that repeats."""
    shared_experts: int = 0
    dense_layers: int = 0
    """The first layers, which have no experts."""
    dense_between: bool = False
    """Whether every other layer has none."""
    latent: tuple[int, int] | None = None
    """The ranks of the queries' and of the keys' projections, under latent attention."""


_UNSTATED = {
    "deepseek2-16b": Unstated(shared_experts=2, dense_layers=1, latent=(0, 512)),
    "deepseek3-671b": Unstated(shared_experts=1, dense_layers=3, latent=(1536, 512)),
    "gemma3-12b": Unstated(windows=(1024,) * 5 + (None,)),
    "gpt-oss-120b": Unstated(windows=(128, None)),
    "llama4-17b-128e": Unstated(windows=(None, None), shared_experts=1, dense_between=True),
    "llama4-17b-16e": Unstated(shared_experts=1),
}
_LATENT_HEAD = 160
"""Latent attention's keys are 192 long and its values 128. This is the same work."""
_GPT_VOCABULARY = 50_304


@dataclass(frozen=True)
class Architecture:
    run: Run

    @property
    def unstated(self) -> Unstated:
        return _UNSTATED.get(self.run["model"], Unstated())

    @property
    def width(self) -> int:
        return self.run.count("d_model")

    @property
    def heads(self) -> tuple[int, int]:
        """Of the queries, and of the keys, which are repeated if more devices share them."""
        heads, shards = self.run.count("heads"), self.run.axes.get("tensor", 1)
        return heads, min(heads, max(self.run.count("kv_heads", heads), shards))

    @property
    def head_width(self) -> int:
        usual = _LATENT_HEAD if self.unstated.latent else self.width // self.heads[0]
        return self.run.count("head_dim", usual)

    @property
    def value_width(self) -> int:
        return 128 if self.unstated.latent else self.head_width

    def embeddings(self) -> dict[str, Weight]:
        vocabulary = -(-self.run.count("vocab", _GPT_VOCABULARY) // 128) * 128
        found = {"embed": Weight((vocabulary, self.width), "vocab embed")}
        if not self.run.count("tied_embeddings", self.run["model"].startswith("gpt-")):
            found["unembed"] = Weight((self.width, vocabulary), "embed vocab")
        return found | {"norm": Weight((self.width,), "_")}

    def stacks(self) -> list[tuple[int, list[dict[str, Weight]]]]:
        """Each scan's trips, and the layers of one trip."""
        _, _, first, between, _ = unstated = self.unstated
        sparse, length = bool(self.run["experts"]), len(unstated.windows)
        block = [self._layer(sparse and not (between and n == 0)) for n in range(length)]
        rest = (self.run.count("layers") - first) // length, block
        return [(first, [self._layer(False)]), rest] if first else [rest]

    def _layer(self, sparse: bool) -> dict[str, Weight]:
        run, width, (heads, kv_heads) = self.run, self.width, self.heads
        found = {name: Weight((width,), "_") for name in ("attention_norm", "mlp_norm")}
        ranks = self.unstated.latent or (0, 0)
        for name, rank in zip(("query_down", "key_down"), ranks, strict=True):
            found |= {name: Weight((width, rank), "embed _")} if rank else {}
        found["query"] = Weight((ranks[0] or width, heads * self.head_width), "embed heads")
        for name in ("key", "value"):
            found[name] = Weight((ranks[1] or width, kv_heads * self.head_width), "embed heads")
        found["out"] = Weight((heads * self.value_width, width), "heads embed")
        hidden, inputs = run.count("d_ff"), ("up", "gate")[: 1 + run.count("gated_mlp")]
        if sparse:
            experts, hidden = run.count("experts"), run.count("expert_d_ff")
            found["router"] = Weight((width, experts), "embed _")
            into = Weight((experts, width, hidden), "expert embed hidden")
            found |= {f"expert_{name}": into for name in inputs}
            found["expert_down"] = Weight((experts, hidden, width), "expert hidden embed")
            hidden *= self.unstated.shared_experts
        if hidden:
            found |= dict.fromkeys(inputs, Weight((width, hidden), "embed hidden"))
            found["down"] = Weight((hidden, width), "hidden embed")
        return found
