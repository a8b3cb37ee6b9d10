"""Trains on a `Cluster` with Ray Train.

On the driver, `JaxTrainer` takes the cluster and its plans. In the training loop, `load` gives a
planned function and `get_mesh` the mesh.
"""

from planner.errors import PlannerError


class _NeedsRay(PlannerError, ImportError):
    pass


try:
    import ray.train.v2.jax  # noqa: F401
except ImportError as error:
    raise _NeedsRay(
        f"planner.ray needs Ray Train, which cannot be imported ({error}). Install the extra "
        "jax-planner[ray]: from a checkout, pip install '.[ray]'."
    ) from error
else:
    from planner.ray.scaling import scaling_config
    from planner.ray.trainer import JaxTrainer
    from planner.ray.worker import get_mesh, load

__all__ = ["JaxTrainer", "get_mesh", "load", "scaling_config"]
