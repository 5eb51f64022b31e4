"""Ray's fake node provider, which refuses to launch while the file named by REFUSE exists."""

import os

from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider
from ray.autoscaler.node_launch_exception import NodeLaunchException


class Provider(FakeMultiNodeProvider):
    def create_node_with_resources_and_labels(self, *arguments):
        if os.path.exists(os.environ["REFUSE"]):
            # This is how Ray's provider for AWS passes on what EC2 has answered.
            raise NodeLaunchException("MaxSpotInstanceCountExceeded", "no quota", None)
        return super().create_node_with_resources_and_labels(*arguments)
