"""Runs two Ray nodes on 127.0.0.1 until standard input closes. Their address goes to the file that is named."""

import sys
from pathlib import Path

from ray._private import ray_constants
from ray._private.node import Node
from ray.cluster_utils import Cluster

# Otherwise Ray swaps 127.0.0.1 for the address that it would use to reach a public DNS server.
assert not ray_constants.ENABLE_RAY_CLUSTER
# Even with the dashboard and usage statistics off, this server asks the clouds' metadata addresses where it runs.
assert callable(Node.start_api_server)
Node.start_api_server = lambda *_, **__: None

node = {"node_ip_address": "127.0.0.1", "num_cpus": 1, "object_store_memory": 80 << 20, "include_log_monitor": False}
cluster = Cluster()
try:
    cluster.add_node(**node, include_dashboard=False, no_monitor=True, dashboard_agent_listen_port=0)
    cluster.add_node(**node)
    Path(sys.argv[1]).write_text(f"{cluster.address}\n")
    sys.stdin.read()
finally:
    cluster.shutdown()
