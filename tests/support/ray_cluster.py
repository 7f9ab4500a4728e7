"""A real Ray cluster on loopback: a control store, and a raylet with its own workers for each node."""

import os
import secrets
import socket
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil
import pytest

from neuron_loader.units import MiB

_SETTINGS = {
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # so a node takes 127.0.0.1, and looks for no route to the internet
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "500",
}


class LoopbackCluster:
    def __init__(self, home, cluster):
        self.home, self.nodes, self._cluster = home, {}, cluster
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._client_port = listener.getsockname()[1]
        self.client_address = f"ray://127.0.0.1:{self._client_port}"

    @property
    def address(self):
        return self._cluster.address

    def start(self, name, memory, environment):
        """The first is the head. Each has one CPU, and a folder of its own for temporary files."""
        head = {"ray_client_server_port": self._client_port, "include_dashboard": False, "no_monitor": True}
        (folder := self.home / name).mkdir()
        with mock.patch.dict(os.environ, environment | {"TMPDIR": str(folder)}):
            role = {} if self.nodes else head
            self.nodes[name] = self._cluster.add_node(num_cpus=1, memory=memory, object_store_memory=80 * MiB, **role)

    def processes(self, name):
        started = [psutil.Process(process.pid) for _, process in self.nodes[name].live_processes()]
        return started + [child for process in started for child in process.children(recursive=True)]

    def kill(self, name):
        """As when its machine is switched off."""
        for process in self.processes(name):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.nodes.pop(name).kill_all_processes(check_alive=False, wait=True)


@contextmanager
def loopback_cluster():
    """Meanwhile this process's environment lets a child connect."""
    if any(state.isup for name, state in psutil.net_if_stats().items() if name != "lo"):
        pytest.skip("Ray is started only under scripts/on-loopback")
    # Not under pytest's folder, since the path of a Unix socket must be short.
    with tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as home:
        # Without this file the head asks three clouds' metadata services where it is, even with usage reports off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        own = {"HOME": home, "RAY_TMPDIR": home, "RAY_AUTH_TOKEN": secrets.token_hex()}
        with mock.patch.dict(os.environ, _SETTINGS | own):
            utilities = pytest.importorskip("ray.cluster_utils")  # Ray reads its settings as it is imported
            cluster = LoopbackCluster(Path(home), utilities.Cluster(shutdown_at_exit=False))
            try:
                yield cluster
            finally:
                for name in reversed(list(cluster.nodes)):
                    cluster.kill(name)
