# One image for the head and all workers. From the repository's root:
#
#   docker build --platform linux/amd64 -f cluster/Dockerfile -t YOUR_REGISTRY/raypipe:0.3.0 .
#
# Without the platform, an Arm laptop builds an image that the nodes cannot run.
# No CUDA base image is needed: torch's wheels bring the runtime, and the host brings the driver.
# That has to be version 580 or newer, for the CUDA 13.0 of requirements.txt.
FROM python:3.11-slim-bookworm

# Without `video`, the container gets no NVDEC library. GKE mounts the driver in /usr/local/nvidia,
# and leaves it to the image to look there.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility,video \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin \
    RAY_USAGE_STATS_ENABLED=0 \
    PIP_NO_CACHE_DIR=1

# KubeRay's health checks use wget, and Ray's launcher uses the others.
RUN apt-get update \
    && apt-get install -y --no-install-recommends openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/raypipe
COPY cluster/requirements.txt ./
RUN pip install --no-deps --requirement requirements.txt

COPY pyproject.toml README.md ./
COPY raypipe raypipe
COPY jobs jobs
# With no index to turn to, this fails if the pinned packages lack anything.
RUN pip install --no-deps . && pip install --no-index 'raypipe[flow,aws]'
