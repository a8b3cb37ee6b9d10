"""A backend for the imaginary Acme X1: hosts of four, whose switch can add in the network."""

from collections.abc import Sequence

from planner.backend import Backend, CostModel, Optimization, Topology


class AcmeCosts(CostModel):
    def collective_seconds(self, kind: str, axes: tuple[str, ...], nbytes: float) -> float:
        links = {span.link for span in self.topology.spans(axes)}
        switch = self.topology.profile.links[0]
        if kind == "all_reduce" and links == {switch}:
            # The switch sums as the data passes, so every device sends its buffer just once.
            return 2 * switch.latency + nbytes / switch.bandwidth
        return super().collective_seconds(kind, axes, nbytes)


class AcmeBackend(Backend):
    """Its profiles are the files in `profiles`, beside this one."""

    name = "acme"
    device_types = ("acme",)
    api_version = 1

    def cost_model(self, topology: Topology) -> CostModel:
        return AcmeCosts(topology)

    def optimizations(self, topology: Topology) -> Sequence[Optimization]:
        overlap = Optimization("overlap", "A copy engine gathers.", kinds=("all_gather",))
        return [*super().optimizations(topology), overlap]
