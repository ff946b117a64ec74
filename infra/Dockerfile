# docker build --file infra/Dockerfile --tag wsi-featurestore .
# torch's wheels bring CUDA, so the host needs only NVIDIA's driver and container toolkit.
FROM python:3.12-slim

# KubeRay's health checks use wget, and need the agent in ray[default].
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends wget && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md LICENSE /src/
COPY featurestore /src/featurestore
COPY trainers /src/trainers
COPY cli /src/cli
# hadolint ignore=DL3013
RUN pip install --no-cache-dir /src 'ray[default]' && rm -rf /src

# Without this file in its HOME, a Ray head asks cloud metadata addresses what it is running on.
RUN useradd --create-home --uid 1000 fs && echo '{}' > /home/fs/ray_bootstrap_config.yaml
USER 1000
ENV HOME=/home/fs RAY_worker_niceness=0 RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9
WORKDIR /home/fs
CMD ["fs", "--help"]
