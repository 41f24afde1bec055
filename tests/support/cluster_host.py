"""Host a Ray cluster. Each line of input is a new node's resources as JSON, or the raylet id of a node to stop."""

import json
import sys

from ray.cluster_utils import Cluster

NOTICE_DEATH_SOONER = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_timeout_ms": 10_000,
    "health_check_failure_threshold": 3,
}
NODE = {"object_store_memory": 100 * 2**20, "dashboard_agent_listen_port": 0, "memory": 4 * 2**30}


def answer(value):
    print("answer", json.dumps(value), flush=True)


port = int(sys.argv[1])
head = {"num_cpus": 0, "include_dashboard": True, "dashboard_host": "127.0.0.1", "dashboard_port": port}
cluster = Cluster(initialize_head=True, head_node_args=NODE | head | {"_system_config": NOTICE_DEATH_SOONER})
answer([cluster.address, f"http://127.0.0.1:{port}"])
nodes = {}
for request in map(json.loads, sys.stdin):
    if isinstance(request, int):
        answer(cluster.remove_node(nodes.pop(request), allow_graceful=True))
    else:
        node = cluster.add_node(wait=False, **NODE | request)
        nodes[raylet := node.all_processes["raylet"][0].process.pid] = node
        answer(raylet)
