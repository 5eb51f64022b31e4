"""The files in cluster/ and jobs/, checked offline."""

import json
import re
import shlex
import tarfile
import tomllib
from importlib.metadata import requires, version

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from raypipe import Job, VideoReader
from raypipe.cli.arguments import parse_arguments
from raypipe.cli.commands import job_from
from raypipe.distributed.waiting import node_wait_seconds
from raypipe.job.inputs import JobInput
from tests.support.jobs import REPOSITORY

CLUSTER = REPOSITORY / "cluster"


def load(name):
    """Return a file's last document, which is its main one."""
    return list(yaml.safe_load_all((CLUSTER / name).read_text()))[-1]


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


def _allowed_actions(role):
    resources = load("aws-roles.yaml")["Resources"]
    policies = [resources[each["Ref"]]["Properties"] for each in role["ManagedPolicyArns"]]
    documents = [each["PolicyDocument"] for each in policies + role.get("Policies", [])]
    return [
        (action, rule)
        for each in documents
        for rule in each["Statement"]
        for action in rule["Action"]
    ]


def test_the_head_may_do_what_rays_autoscaler_does_and_no_more(monkeypatch):
    """Ray's own provider launches, tags and ends a worker, on moto's EC2 within this process."""
    monkeypatch.setenv("MOTO_EC2_LOAD_DEFAULT_AMIS", "false")
    import boto3
    from moto import mock_aws
    from ray.autoscaler._private.aws.node_provider import AWSNodeProvider

    config, resources = load("aws.yaml"), load("aws-roles.yaml")["Resources"]
    roles = {
        each["Properties"]["InstanceProfileName"]: each["Properties"]["Roles"][0]["Ref"]
        for each in resources.values()
        if each["Type"] == "AWS::IAM::InstanceProfile"
    }
    nodes = {name: each["node_config"] for name, each in config["available_node_types"].items()}
    role_of = {name: roles[each["IamInstanceProfile"]["Name"]] for name, each in nodes.items()}
    allowed = _allowed_actions(resources[role_of.pop("head")]["Properties"])
    (passed,) = [rule["Resource"] for action, rule in allowed if action == "iam:PassRole"]
    assert set(role_of.values()) == {passed["Fn::GetAtt"][0]}

    called = set()
    monkeypatch.setenv("AWS_DEFAULT_REGION", config["provider"]["region"])
    with mock_aws():
        boto3.client("iam").create_instance_profile(InstanceProfileName="raypipe-worker")
        subnet = boto3.client("ec2").describe_subnets()["Subnets"][0]["SubnetId"]
        provider = AWSNodeProvider(config["provider"], config["cluster_name"])
        for ec2 in (provider.ec2, provider.ec2_fail_fast):
            note = lambda model, **_: called.add(f"ec2:{model.name}")  # noqa: E731
            ec2.meta.client.meta.events.register("before-call", note)
        provider.create_node(nodes["l4"] | {"SubnetIds": [subnet], "ImageId": "ami-1"}, {}, 1)
        (worker,) = provider.non_terminated_nodes({})
        provider.set_node_tags(worker, {"ray-node-status": "up-to-date"})
        tags = provider.node_tags(worker)
        provider.terminate_nodes([worker])
    assert called == {action for action, _ in allowed if action.startswith("ec2:")}
    (ending,) = [rule for action, rule in allowed if action == "ec2:TerminateInstances"]
    ((condition, value),) = ending["Condition"]["StringEquals"].items()
    assert tags[condition.removeprefix("aws:ResourceTag/")] == value


def test_every_node_logs_in_to_the_images_registry():
    config, worker = load("aws.yaml"), load("aws-roles.yaml")["Resources"]["WorkerRole"]
    (login,) = config["initialization_commands"]
    assert login.endswith(f"--password-stdin {config['docker']['image'].partition('/')[0]}")
    assert f"--region {config['provider']['region']} " in login
    assert {"ecr:GetAuthorizationToken", "ecr:BatchGetImage", "s3:ListBucket"} <= {
        action for action, _ in _allowed_actions(worker["Properties"])
    }


@pytest.mark.parametrize("source", ["cluster/rayjob.yaml", "docs/clusters.md"])
def test_the_shipped_commands_find_vggsound_in_a_bucket_and_need_nvdec(
    source, s3, awkward, tmp_path
):
    with tarfile.open(tmp_path / "part.tar.gz", "w:gz") as tar:
        tar.add(awkward / "plain.mp4", "scratch/video/abcdefghijk_000030.mp4")
    s3.bucket.upload_file(tmp_path / "part.tar.gz", "vggsound/vggsound_00.tar.gz")
    s3.bucket.put_object(Key="vggsound/vggsound.csv", Body="abcdefghijk,30,dog barking,train\n")
    text = (REPOSITORY / source).read_text().replace("\\\n", "")
    text = text.replace("s3://YOUR_BUCKET", s3.root)
    command = re.search(r"python -m raypipe (run --config \w+ --decoder .*?/shards)", text, re.S)[1]
    job = job_from(parse_arguments(shlex.split(command)))
    assert job.decoder == "nvdec"
    (row,) = JobInput.load(job).manifest.rows()
    assert len(VideoReader(row["path"], "cpu")) == 75


def test_the_rayjob_scales_from_zero_and_ends():
    spec = load("rayjob.yaml")["spec"]
    assert spec["activeDeadlineSeconds"] > node_wait_seconds()
    for group in spec["rayClusterSpec"]["workerGroupSpecs"]:
        # NVIDIA's labels are added to nodes that run already.
        assert not any("nvidia.com" in e for e in group["template"]["spec"].get("nodeSelector", ()))


def test_every_pod_has_the_account_that_the_rayjob_file_creates():
    from kubernetes_validate import validate
    from kubernetes_validate.utils import latest_version

    account, job = yaml.safe_load_all((CLUSTER / "rayjob.yaml").read_text())
    assert validate(account, latest_version(), strict=True)
    assert account["kind"] == "ServiceAccount"
    spec = job["spec"]["rayClusterSpec"]
    for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"]):
        assert group["template"]["spec"]["serviceAccountName"] == account["metadata"]["name"]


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


def _needed(*extras):
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    optional = [each for extra in extras for each in project["optional-dependencies"][extra]]
    return list(map(Requirement, project["dependencies"] + optional))


def _needed_by_ray_data():
    needed = map(Requirement, requires("ray"))
    return [each for each in needed if 'extra == "data"' in str(each.marker)]


def test_the_image_pins_all_dependencies_and_finds_the_driver():
    pins = dict(re.findall(r"^([\w-]+)==(\S+)$", (CLUSTER / "requirements.txt").read_text(), re.M))
    for needed in _needed("flow", "aws") + _needed_by_ray_data():
        assert pins[canonicalize_name(needed.name)] in needed.specifier, needed
    assert pins["ray"] == load("rayjob.yaml")["spec"]["rayClusterSpec"]["rayVersion"]
    assert pins["ray"] == version("ray")

    dockerfile = (CLUSTER / "Dockerfile").read_text()
    assert "LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in dockerfile
    cuda = ".".join(pins["cuda-toolkit"].split(".")[:2])
    for text in (dockerfile, (REPOSITORY / "docs" / "clusters.md").read_text()):
        assert f"CUDA {cuda}" in text  # Another CUDA needs another driver than these name.
        assert "docker build --platform linux/amd64" in text
    copied = {e for line in re.findall(r"^COPY (.*) \S+$", dockerfile, re.M) for e in line.split()}
    kept = re.findall(r"^!(.*)", (CLUSTER / "Dockerfile.dockerignore").read_text(), re.M)
    assert copied == set(kept)


def test_the_runtime_env_keeps_in_step_with_the_project_and_with_ray():
    from ray.runtime_env import RuntimeEnv

    listed = set(map(Requirement, RuntimeEnv(**load("runtime-env.yaml")).pip_config()["packages"]))
    own = {each for each in _needed("flow") if each.name != "ray"}
    assert own <= listed
    assert {each.name for each in listed - own} <= {each.name for each in _needed_by_ray_data()}
    floors = {e.name: s.version for e in listed for s in e.specifier if s.operator == ">="}
    for needed in _needed_by_ray_data():
        assert floors[needed.name] in needed.specifier, needed
