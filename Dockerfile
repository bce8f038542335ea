# The image that every step runs in, with the versions of uv.lock.
#   docker build -t IMAGE .                           for CPUs
#   docker build -t IMAGE --build-arg EXTRAS=gpu .    with CUDA's libraries; the host brings the driver
FROM debian:trixie-slim AS build
ARG EXTRAS=""
WORKDIR /source
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates g++ python3-dev python3-venv
RUN python3 -m venv /opt/uv && /opt/uv/bin/pip install 'uv>=0.9'
ENV UV_PROJECT_ENVIRONMENT=/opt/maskline
COPY pyproject.toml uv.lock ./
RUN /opt/uv/bin/uv sync --frozen --no-dev --no-install-project $(for extra in $EXTRAS; do echo --extra $extra; done)
COPY README.md LICENSE ./
COPY maskline/__init__.py maskline/py.typed maskline/
COPY pipeline pipeline
COPY components components
COPY modules modules
RUN /opt/uv/bin/uv sync --frozen --no-dev --no-editable $(for extra in $EXTRAS; do echo --extra $extra; done)

FROM debian:trixie-slim
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates python3 && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/maskline /opt/maskline
ENV PATH=/opt/maskline/bin:/usr/local/bin:/usr/bin:/bin
WORKDIR /work
CMD ["maskline", "--help"]
