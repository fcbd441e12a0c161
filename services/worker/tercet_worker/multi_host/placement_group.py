"""Reserves a replica's hosts with a Ray placement group."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from tercet_common.errors import StartupError
from tercet_common.settings import WorkerSettings
from tercet_runtime import gpu_host, tpu_host
from tercet_worker.multi_host.jax_distributed import JOIN_SECONDS

logger = logging.getLogger(__name__)

_SLICE_LABEL = "ray.io/tpu-slice-name"


def reserve_hosts(settings: WorkerSettings) -> list[dict[str, Any]]:
    """Return the actor options for each other host. Ray frees the hosts when this process ends."""
    # Read on import. Ray would report usage, and would answer SIGTERM with a stack trace.
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_DISABLE_FAILURE_SIGNAL_HANDLER="1")
    os.environ.update(RAY_ENABLE_AUTO_CONNECT="0")  # Or a call after its shutdown would start a new cluster.
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    try:
        ray.init(
            settings.ray_address or "auto", _node_ip_address=settings.master_addr, logging_level=logging.ERROR
        )
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise StartupError(
            f"Cannot join Ray from {settings.master_addr}. Is a node running here? {error}"
        ) from error
    own_id = ray.get_runtime_context().get_node_id()
    own = next(node for node in ray.nodes() if node["NodeID"] == own_id)
    bundle = host_bundle(settings, own["Resources"])
    same_slice = {name: value for name, value in own["Labels"].items() if name == _SLICE_LABEL}
    selectors = [{"ray.io/node-id": own_id}, *[same_slice] * (settings.nnodes - 1)]
    group = ray.util.placement_group(
        [bundle] * settings.nnodes, "STRICT_SPREAD", bundle_label_selector=selectors
    )
    logger.info("Waiting for %d hosts, each with %s free", settings.nnodes, bundle)
    if not group.wait(JOIN_SECONDS):
        raise StartupError(
            f"--nnodes is {settings.nnodes}, but after {JOIN_SECONDS} s Ray still lacks so many nodes, "
            f"this one among them, with {bundle} free."
        )
    return [
        actor_resources(bundle) | {"scheduling_strategy": PlacementGroupSchedulingStrategy(group, host)}
        for host in range(1, settings.nnodes)
    ]


def host_bundle(settings: WorkerSettings, resources: Mapping[str, float]) -> dict[str, float]:
    """What to reserve on each host, given this node's resources.

    A host's accelerators are one replica's, and so is a host's CPU, whose kernels take every core.
    """
    if tpu_host.usable_chips():
        return {"TPU": resources.get("TPU", 1)}
    if settings.platform not in ("auto", "gpu") or not gpu_host.usable_gpus():
        return {"CPU": resources.get("CPU", 1)}
    if (count := resources.get("GPU", 0)) < (each := settings.parallelism.num_devices // settings.nnodes):
        raise StartupError(
            f"The replica takes {each} GPUs on each host, but this Ray node has {count:g}. "
            "See `ray start --num-gpus`."
        )
    return {"GPU": count}


def actor_resources(bundle: Mapping[str, float]) -> dict[str, Any]:
    """The options of an actor that takes a whole bundle. Ray names its GPUs in CUDA_VISIBLE_DEVICES."""
    others = {name: count for name, count in bundle.items() if name not in ("CPU", "GPU")}
    return {"num_cpus": bundle.get("CPU", 0), "num_gpus": bundle.get("GPU", 0), "resources": others}
