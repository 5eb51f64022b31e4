# One image for the head and all workers. From the repository's root:
#
#   docker build -f cluster/Dockerfile -t YOUR_REGISTRY/raypipe:0.1.0 .
#
# No CUDA base image is needed: torch's wheels bring the runtime, and the host brings the driver.
FROM python:3.11-slim-bookworm

# Without `video`, the container gets no NVDEC library.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility,video \
    RAY_USAGE_STATS_ENABLED=0 \
    PIP_NO_CACHE_DIR=1

# KubeRay's health checks use wget, and Ray's launcher uses the others.
RUN apt-get update \
    && apt-get install -y --no-install-recommends openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/raypipe
COPY pyproject.toml README.md ./
COPY raypipe raypipe
COPY jobs jobs
RUN pip install ".[flow]" "ray[data,train,default]==2.61.0" boto3
