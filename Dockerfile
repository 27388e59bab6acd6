# Targets: cpu (the default), cuda and export. docs/deployment.md describes them.

# A base image needs venv and Python 3.11, which the pins are for. NVIDIA's libraries come from pip.
ARG BASE_IMAGE=python:3.11-slim-bookworm
ARG CUDA_BASE_IMAGE=${BASE_IMAGE}

FROM ${BASE_IMAGE} AS builder
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
# pip gets its own environment, which keeps it out of the final images.
RUN python3 -m venv /pip && python3 -m venv --without-pip /opt/convserve
ENV PIP="/pip/bin/pip --python /opt/convserve/bin/python"
COPY deploy/pins /pins

FROM builder AS wheel
COPY . /source
RUN /pip/bin/pip wheel --no-deps --wheel-dir /wheel /source

# The resizer has no wheel for Arm Linux, so it is compiled there. cargo-web is Debian's newer Rust.
FROM builder AS resizer
RUN resizer="$(grep ^cykooz-resizer /pins/cpu.txt)" && mkdir /resizer \
    && if [ "$(uname -m)" != x86_64 ]; then \
        apt-get update && apt-get install --yes --no-install-recommends cargo-web gcc libc6-dev \
        && /pip/bin/pip wheel --no-binary cykooz-resizer --wheel-dir /resizer "$resizer"; \
    fi

# The dependencies are installed before convserve, so that a code change reuses their layer.
FROM builder AS cpu-environment
COPY --from=resizer /resizer /resizer
RUN $PIP install --find-links /resizer --requirement /pins/cpu.txt \
    && find /opt/convserve -type d -name tests -prune -exec rm -r {} +
COPY --from=wheel /wheel /wheel
RUN $PIP install --no-index "$(echo /wheel/*.whl)[cpu,otel]"

# This repeats the builder's setup on the CUDA base image, because a virtual environment works only
# with the Python that created it.
FROM ${CUDA_BASE_IMAGE} AS cuda-environment
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python3 -m venv /pip && python3 -m venv --without-pip /opt/convserve
ENV PIP="/pip/bin/pip --python /opt/convserve/bin/python"
COPY deploy/pins /pins
COPY --from=resizer /resizer /resizer
RUN $PIP install --find-links /resizer --requirement /pins/cuda.txt
COPY --from=wheel /wheel /wheel
RUN $PIP install --no-index "$(echo /wheel/*.whl)[cuda,otel]"

FROM builder AS export-environment
# An index with PyTorch's CPU build saves several gigabytes.
ARG PIP_EXTRA_INDEX_URL
COPY --from=resizer /resizer /resizer
RUN $PIP install --find-links /resizer --requirement /pins/export.txt
COPY --from=wheel /wheel /wheel
RUN $PIP install --no-index "$(echo /wheel/*.whl)[cpu,timm]"

FROM ${BASE_IMAGE} AS export
COPY --from=export-environment /opt/convserve /opt/convserve
# A new volume inherits this folder's owner, so that export can write to it.
RUN install -d -o 10001 -g 10001 /models
# torch looks up the user's name, and user 10001 has no entry in /etc/passwd.
ENV PATH=/opt/convserve/bin:$PATH HOME=/tmp USER=convserve
USER 10001:10001
ENTRYPOINT ["convserve"]
CMD ["export", "--help"]

FROM ${CUDA_BASE_IMAGE} AS cuda
COPY --from=cuda-environment /opt/convserve /opt/convserve
COPY deploy/healthcheck.py /opt/convserve/
ENV PATH=/opt/convserve/bin:$PATH HOME=/tmp CONVSERVE_HOST=0.0.0.0 CONVSERVE_HTTP_PORT=8080 \
    CONVSERVE_DEVICE=cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility,video
# GKE mounts the NVIDIA driver here.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
USER 10001:10001
EXPOSE 50051 8080
HEALTHCHECK --interval=5s --start-period=5m CMD ["python", "/opt/convserve/healthcheck.py"]
ENTRYPOINT ["convserve"]
CMD ["serve", "/models"]

FROM ${BASE_IMAGE} AS cpu
COPY --from=cpu-environment /opt/convserve /opt/convserve
COPY deploy/healthcheck.py /opt/convserve/
ENV PATH=/opt/convserve/bin:$PATH CONVSERVE_HOST=0.0.0.0 CONVSERVE_HTTP_PORT=8080 \
    CONVSERVE_DEVICE=cpu
USER 10001:10001
EXPOSE 50051 8080
HEALTHCHECK --interval=5s --start-period=2m CMD ["python", "/opt/convserve/healthcheck.py"]
ENTRYPOINT ["convserve"]
CMD ["serve", "/models"]
