"""The runtime on several processes or machines, on Ray."""

from importlib.util import find_spec

if find_spec("ray") is None:
    raise ModuleNotFoundError("callboard.cluster needs callboard's `cluster` extra", name="ray")

from callboard.cluster.link import ReplicaStatistics
from callboard.cluster.opening import Cluster, open_cluster

__all__ = ["Cluster", "ReplicaStatistics", "open_cluster"]
