"""Real Ray heads on loopback, as `ray start` makes them."""

import os
import secrets
import socket
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import yaml

from tests.support.jobs import started, wait_for

RAY = (str(Path(sys.executable).with_name("ray")),)
_HEAD_ID = "f" * 51 + "00000"


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


def fake_cloud(node_types):
    """For Ray's own autoscaler, whose "nodes" are then raylets on this machine."""
    flags = (
        "use_node_id_as_ip",
        "disable_node_updaters",
        "disable_launch_config_check",
        "launch_multiple",
    )
    stages = (
        "initialization",
        "setup",
        "head_setup",
        "worker_setup",
        "head_start_ray",
        "worker_start_ray",
    )
    head = {"ray.head.default": {"resources": {"CPU": 0}, "max_workers": 0}}
    return {
        "cluster_name": "fake",
        "max_workers": 8,
        "idle_timeout_minutes": 0.15,
        "upscaling_speed": 10,
        "provider": {
            "type": "external",
            "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
            "head_node_id": _HEAD_ID,
            **dict.fromkeys(flags, True),
        },
        "auth": {},
        "head_node_type": "ray.head.default",
        "available_node_types": {
            name: {"node_config": {}, "min_workers": 0, **each}
            for name, each in (head | node_types).items()
        },
        "file_mounts": {},
        "cluster_synced_files": [],
        **{f"{stage}_commands": [] for stage in stages},
    }


@contextmanager
def head(*flags, environment=(), cloud=None):
    """Gives `address`, `dashboard`, `metrics`, `command`, and the `environment` to join it."""
    port, dashboard, metrics, agent, client = free_ports(5)
    joining = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    own = {
        **joining,
        **dict(environment),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        if cloud:
            cloud = cloud | {"provider": cloud["provider"] | {"gcs_address": f"127.0.0.1:{port}"}}
            (config := Path(folder, "cloud.yaml")).write_text(yaml.safe_dump(cloud))
            flags = (*flags, f"--autoscaling-config={config}")
            own |= {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1"}
            own |= {"RAY_CLOUD_INSTANCE_ID": _HEAD_ID, "RAY_OVERRIDE_NODE_ID_FOR_TESTING": _HEAD_ID}
            own |= {"AUTOSCALER_UPDATE_INTERVAL_S": "1"}
        with started(
            *("start", "--head", "--block", "--node-ip-address=127.0.0.1", "--disable-usage-stats"),
            *(
                f"--port={port}",
                f"--dashboard-port={dashboard}",
                f"--metrics-export-port={metrics}",
            ),
            *(f"--dashboard-agent-listen-port={agent}", f"--ray-client-server-port={client}"),
            *("--min-worker-port=0", "--max-worker-port=0", "--object-store-memory=200000000"),
            f"--temp-dir={folder}",
            *flags,
            program=RAY,
            environment=own,
        ) as command:
            has_ended = lambda: command.process.poll() is not None  # noqa: E731
            wait_for(
                lambda: (
                    Path(folder, "ray_current_cluster").exists()
                    or has_ended()
                    or command.family("ray::RuntimeEnvAgent")
                ),
                "the head",
            )
            assert not has_ended(), command.finish().stderr
            yield SimpleNamespace(
                address=f"127.0.0.1:{port}",
                dashboard=f"http://127.0.0.1:{dashboard}",
                metrics=f"http://127.0.0.1:{metrics}",
                command=command,
                environment=joining,
                folder=Path(folder),
            )
