# An autoscaling cluster for Ray's launcher. Replace the values in CAPITALS; docs/clusters.md has
# the steps. No cloud launch has been run with this file.
#
# `ray up` needs boto3, which `pip install '.[aws]'` brings, and the profiles of aws-roles.yaml.
cluster_name: raypipe    # The head's role may end only the instances of a cluster with this name.
max_workers: 24
upscaling_speed: 10
idle_timeout_minutes: 3

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: YOUR_REGISTRY/raypipe:0.3.0    # built from cluster/Dockerfile
  container_name: raypipe
  pull_before_run: true
  run_options:
    - --ulimit nofile=65536:65536
    - --env NVIDIA_DRIVER_CAPABILITIES=compute,utility,video
  worker_run_options:
    - --env NVIDIA_VISIBLE_DEVICES=all

# Every node runs this on its host, before it pulls the image. Remove it for a public image.
initialization_commands:
  - >-
    aws ecr get-login-password --region us-east-1
    | docker login --username AWS --password-stdin YOUR_REGISTRY

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}    # so that no decoding lands here
    node_config:
      InstanceType: m6i.xlarge
      ImageId: &image YOUR_AMI    # Ubuntu with Docker, `aws`, NVIDIA's toolkit and driver 580+
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 150, VolumeType: gp3}
      IamInstanceProfile: {Name: raypipe-head}

  # `nvdec` is the engines of all the node's GPUs. `raypipe doctor` on a node tells you the count.
  l4:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1, nvdec: 4}
    node_config:
      InstanceType: g6.2xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
      IamInstanceProfile: &role {Name: raypipe-worker}
      InstanceMarketOptions: &spot {MarketType: spot}    # remove for on-demand

  t4:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 4, GPU: 1, nvdec: 2}
    node_config:
      InstanceType: g4dn.xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
      IamInstanceProfile: *role
      InstanceMarketOptions: *spot

  # Optional: raise max_workers for jobs with `hybrid` or `decoder: cpu`.
  cpu:
    min_workers: 0
    max_workers: 0
    resources: {CPU: 32}
    node_config:
      InstanceType: c7a.8xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
      IamInstanceProfile: *role
      InstanceMarketOptions: *spot

# The image has all that is needed. The launcher's defaults would install a nightly Ray, and open
# the dashboard on every address.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []
head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --object-manager-port=8076 --num-cpus=0
    --dashboard-host=127.0.0.1 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076 --disable-usage-stats
