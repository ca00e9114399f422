"""Ray clusters on this machine, which talk to nothing outside it."""

import contextlib
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import ray.data
from ray._private import node, ray_constants
from ray.cluster_utils import Cluster

LOOPBACK = "127.0.0.1"


def one_node(store_bytes: int = 200 << 20) -> AbstractContextManager[None]:
    return _cluster(store_bytes, {"num_cpus": 1})


def two_nodes(trainers: int = 2, store_bytes: int = 200 << 20) -> AbstractContextManager[None]:
    """The head has the resource "trainer" and no CPU, so Ray Data's tasks run on the other node."""
    head = {"num_cpus": 0, "resources": {"trainer": trainers}}
    return _cluster(store_bytes, head, {"num_cpus": 1})


@contextlib.contextmanager
def _cluster(store_bytes: int, head: dict[str, Any], *others: dict[str, Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        environment = {
            "RAY_TMPDIR": folder,
            "RAY_AUTH_TOKEN": secrets.token_hex(32),  # Or Ray would write one under ~/.ray.
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, this means "loopback only".
            "RAY_raylet_start_wait_time_s": "60",
            "RAY_worker_register_timeout_seconds": "300",
            "RAY_worker_niceness": "0",  # At Ray's 15, workers starve on a busy machine.
            "GLOO_SOCKET_IFNAME": "lo",
        }
        stack.enter_context(mock.patch.dict(os.environ, environment))
        stack.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        # Even with no dashboard and no usage statistics, Ray's API server asks the cloud metadata
        # addresses which cloud it is on. No option prevents that, so it is not started.
        stack.enter_context(mock.patch.object(node.Node, "start_api_server"))

        cluster = Cluster()
        stack.callback(cluster.shutdown)
        each = {
            "node_ip_address": LOOPBACK,
            "include_dashboard": False,
            "dashboard_agent_listen_port": 0,
            "object_store_memory": store_bytes,
        }
        cluster.add_node(no_monitor=True, **head, **each)
        for other in others:
            cluster.add_node(**other, **each)
        stack.callback(ray.shutdown)
        ray.init(address=cluster.address, _node_ip_address=LOOPBACK, log_to_driver=False)
        ray.data.DataContext.get_current().enable_progress_bars = False
        yield
