# The image that every step runs in, with the versions of uv.lock.
#   docker build -t IMAGE .                           for CPUs
#   docker build -t IMAGE --build-arg EXTRAS=gpu .    with CUDA's libraries; the host brings the driver
#   docker build -t IMAGE --build-arg USER=0 .        as root, which Dataflow's workers must be
# The version of Beam that uv.lock has for Debian 13's Python.
FROM apache/beam_python3.13_sdk:2.78.0 AS beam

FROM debian:trixie-slim AS build
ARG EXTRAS=""
WORKDIR /source
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates g++ python3-dev python3-venv
RUN python3 -m venv /opt/uv && /opt/uv/bin/pip install 'uv>=0.9'
ENV UV_PROJECT_ENVIRONMENT=/opt/maskline
COPY pyproject.toml uv.lock ./
RUN /opt/uv/bin/uv sync --frozen --no-dev --no-install-project $(for extra in gcs s3 $EXTRAS; do echo --extra $extra; done)
COPY README.md LICENSE ./
COPY maskline/__init__.py maskline/py.typed maskline/
COPY pipeline pipeline
COPY components components
COPY modules modules
RUN /opt/uv/bin/uv sync --frozen --no-dev --no-editable $(for extra in gcs s3 $EXTRAS; do echo --extra $extra; done)
# Beam's boot program calls pip.
RUN /opt/uv/bin/uv pip install --python /opt/maskline pip

FROM debian:trixie-slim
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates python3 && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/maskline /opt/maskline
COPY --from=beam /opt/apache/beam/boot /opt/apache/beam/boot
COPY scripts/container_entry.sh /usr/local/bin/container_entry.sh
# A cluster may choose any user. So all may write to the home, and to where Kubeflow and Dataflow put buckets.
RUN useradd --uid 10001 --home-dir /work maskline && install -d -m 1777 /work /gcs /s3 /minio /var/opt/google
# Vertex AI and GKE mount the GPU's driver at /usr/local/nvidia. NVIDIA's container runtime reads its own variable.
ENV PATH=/opt/maskline/bin:/usr/local/nvidia/bin:/usr/local/bin:/usr/bin:/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RUN_PYTHON_SDK_IN_DEFAULT_ENVIRONMENT=1 \
    HOME=/work
# A number, since Kubernetes can't tell from a name that it is not root.
ARG USER=10001
USER $USER
WORKDIR /work
ENTRYPOINT ["/usr/local/bin/container_entry.sh"]
