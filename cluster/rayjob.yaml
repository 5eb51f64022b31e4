# A KubeRay RayJob that brings up a cluster, runs one job and removes the cluster. Replace the
# values in CAPITALS; docs/clusters.md has the steps. No cloud launch has been run with this file.
# It needs KubeRay 1.5.1 or newer, for `authOptions`.

# Workload identity is granted to this account. Without it, KubeRay would give the head an account
# that is named after the cluster, and so differs in every try.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: raypipe
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raypipe-vggsound
spec:
  # With `--decoder nvdec`, a node whose driver does not work fails the job instead of slowing it.
  entrypoint: >-
    python -m raypipe run --config vggsound --decoder nvdec
    --root 's3://YOUR_BUCKET/vggsound/*.tar.gz'
    s3://YOUR_BUCKET/vggsound/vggsound.csv s3://YOUR_BUCKET/vggsound/shards
  activeDeadlineSeconds: 43200    # After 12 hours the job is ended, and not tried again.
  backoffLimit: 3    # a new try resumes the job
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 120
    headGroupSpec:
      serviceType: ClusterIP    # the dashboard is not reachable from outside Kubernetes
      rayStartParams:
        num-cpus: "0"    # so that no decoding lands here
      template:
        spec:
          restartPolicy: Never
          serviceAccountName: raypipe
          containers:
            - name: head
              image: &image YOUR_REGISTRY/raypipe:0.3.0    # built from cluster/Dockerfile
              envFrom: &credentials
                - secretRef: {name: raypipe-storage, optional: true}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      # One group for each GPU model. `nvdec` is the engines of all the pod's GPUs.
      #
      # Select by a label that the node autoscaler knows before a node exists. It does not know
      # nvidia.com/gpu.product, which is added to running nodes, and so would never start one.
      #
      #                      YOUR_GPU_LABEL                       YOUR_L4      YOUR_T4
      #   GKE                cloud.google.com/gke-accelerator     nvidia-l4    nvidia-tesla-t4
      #   EKS, node groups   node.kubernetes.io/instance-type     g6.2xlarge   g4dn.xlarge
      #   EKS, Auto Mode     eks.amazonaws.com/instance-gpu-name  l4           t4
      #   Karpenter on AWS   karpenter.k8s.aws/instance-gpu-name  l4           t4
      - groupName: l4
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams:
          resources: '"{\"nvdec\": 4}"'
        template:
          spec:
            restartPolicy: Never
            serviceAccountName: raypipe
            nodeSelector:
              YOUR_GPU_LABEL: YOUR_L4
              # karpenter.sh/capacity-type: spot    # or your cloud's label for spot nodes
            tolerations: &gpu-taint
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: *image
                envFrom: *credentials
                env: &video
                  - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility,video"}
                resources:
                  requests: {cpu: "6", memory: 20Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "6", memory: 20Gi, nvidia.com/gpu: "1"}
      - groupName: t4
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams:
          resources: '"{\"nvdec\": 2}"'
        template:
          spec:
            restartPolicy: Never
            serviceAccountName: raypipe
            nodeSelector:
              YOUR_GPU_LABEL: YOUR_T4
            tolerations: *gpu-taint
            containers:
              - name: worker
                image: *image
                envFrom: *credentials
                env: *video
                resources:
                  requests: {cpu: "3", memory: 12Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "3", memory: 12Gi, nvidia.com/gpu: "1"}
      # Optional: raise maxReplicas for jobs with `hybrid` or `decoder: cpu`.
      - groupName: cpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 0
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            serviceAccountName: raypipe
            containers:
              - name: worker
                image: *image
                envFrom: *credentials
                resources:
                  requests: {cpu: "16", memory: 16Gi}
                  limits: {cpu: "16", memory: 16Gi}
