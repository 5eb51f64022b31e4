"""The files in cluster/ and jobs/, checked offline."""

import json
import re
import tomllib
from importlib.metadata import version

import pytest
import yaml

from raypipe import Job
from tests.support.jobs import REPOSITORY

CLUSTER = REPOSITORY / "cluster"


def load(name):
    return yaml.safe_load((CLUSTER / name).read_text())


@pytest.mark.parametrize(
    "path", sorted((REPOSITORY / "jobs").glob("*.yaml")), ids=lambda path: path.name
)
def test_job_files_are_valid(path):
    assert Job.from_yaml(path, manifest="m").clip.frames != 0


def test_aws_config():
    import botocore.session
    from botocore.validate import validate_parameters
    from ray.autoscaler._private.util import prepare_config, validate_config

    validate_config(config := prepare_config(load("aws.yaml")))
    # Ray passes `node_config` to EC2 unchecked.
    ec2 = botocore.session.get_session().get_service_model("ec2").operation_model("RunInstances")
    types = config["available_node_types"]
    for each in types.values():
        validate_parameters(each["node_config"] | {"MinCount": 1, "MaxCount": 1}, ec2.input_shape)
    assert types.pop(config["head_node_type"])["resources"] == {"CPU": 0}
    assert all(each["min_workers"] == 0 for each in types.values())
    assert all(
        ("GPU" in each["resources"]) == ("nvdec" in each["resources"]) for each in types.values()
    )
    commands = json.dumps([config[name] for name in config if name.endswith("_commands")])
    assert "0.0.0.0" not in commands
    assert "pip" not in commands


def test_rayjob():
    from kubernetes_validate import validate
    from kubernetes_validate.utils import latest_version
    from ray.autoscaler._private.kuberay.autoscaling_config import (
        _derive_autoscaling_config_from_ray_cr,
    )

    spec = load("rayjob.yaml")["spec"]["rayClusterSpec"]
    for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, **group["template"]}
        assert validate(pod, latest_version(), strict=True)
        (container,) = pod["spec"]["containers"]
        if "nvidia.com/gpu" in container["resources"]["limits"]:
            assert "video" in container["env"][0]["value"]
    # What Ray's autoscaler makes of it, which it checks against its own schema.
    cluster = {"metadata": {"name": "a", "namespace": "b"}, "spec": spec}
    types = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]
    assert {
        name: (each["resources"].get("nvdec"), each["min_workers"]) for name, each in types.items()
    } == {"headgroup": (None, 0), "l4": (4, 0), "t4": (2, 0), "cpu": (None, 0)}
    assert not types["headgroup"]["resources"].get("CPU")


def test_the_clusters_get_the_tested_ray_and_all_dependencies():
    from packaging.requirements import Requirement
    from ray.runtime_env import RuntimeEnv

    (pinned,) = re.findall(r"ray\[.*\]==([\d.]+)", (CLUSTER / "Dockerfile").read_text())
    assert pinned == load("rayjob.yaml")["spec"]["rayClusterSpec"]["rayVersion"] == version("ray")
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    needed = {each for each in project["dependencies"] if Requirement(each).name != "ray"}
    assert needed <= set(RuntimeEnv(**load("runtime-env.yaml")).pip_config()["packages"])
