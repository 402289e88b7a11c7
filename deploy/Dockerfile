# This one image runs the router, the Ray head and the workers. It was never built: see README.md.
# From the root of the checkout:
#
#   docker build -f deploy/Dockerfile -t splitflash:0.1.0 .
#   docker run --shm-size 1g -p 8000:8000 -e SPLITFLASH_API_KEY splitflash:0.1.0
#
# To serve on GPUs, add `--gpus all` to `docker run`. The host needs NVIDIA's driver 580 or later.

# The full image has g++.
FROM python:3.11-bookworm AS build
RUN python -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH
WORKDIR /src
COPY constraints.txt ./
# The large packages get a layer that outlives edits to the source. Plain `ray` lacks the agent
# that answers KubeRay's probes. constraints.txt pins them.
RUN pip install --no-cache-dir -c constraints.txt torch nixl transformers 'ray[default]'
COPY . .
# The package installs even if its kernels fail to compile, so check that they are there.
RUN pip install --no-cache-dir -c constraints.txt . \
    && python -I -c "import splitflash.kernels.cpu._native"

FROM python:3.11-slim-bookworm
# Triton compiles a C launcher at run time. CUDA's libraries come with torch.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home splitflash \
    && install -d -o splitflash -g splitflash /home/splitflash/.cache
COPY --from=build /opt/venv /opt/venv
# GKE mounts the driver at /usr/local/nvidia, and does not add it to the loader's cache.
ENV PATH=/opt/venv/bin:$PATH:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PYTHONUNBUFFERED=1 \
    RAY_USAGE_STATS_ENABLED=0 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
# The user is a number, because Kubernetes cannot check runAsNonRoot against a name.
USER 1000
WORKDIR /home/splitflash
EXPOSE 8000
CMD ["splitflash", "serve", "--host", "0.0.0.0"]
