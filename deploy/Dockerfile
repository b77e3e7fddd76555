# Three images, chosen by --target: cpu (the default), gpu and router. Build from the repository's root.
FROM debian:12.11-slim AS router
RUN apt-get update && apt-get install -y --no-install-recommends haproxy && rm -rf /var/lib/apt/lists/*
USER 10001
# On this signal, HAProxy lets open requests finish.
STOPSIGNAL SIGUSR1
ENTRYPOINT ["haproxy", "-db", "-f", "/etc/haproxy/haproxy.cfg"]

FROM python:3.15.1-slim-bookworm AS server
ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/opt/constraints.txt PATH=/opt/venv/bin:$PATH
COPY constraints.txt /opt/constraints.txt
RUN useradd --uid 10001 --create-home longreach && python3 -m venv /opt/venv
ENV HF_HOME=/data/models XDG_CACHE_HOME=/data/kernels TRITON_CACHE_DIR=/data/kernels/triton LONGREACH_HOST=0.0.0.0
# A new volume takes its owner from the folder that it covers.
RUN install -d -o longreach -g longreach -m 700 /data/models /data/kernels /data/kv
EXPOSE 8000
ENTRYPOINT ["longreach"]
CMD ["serve"]

FROM server AS gpu
# GKE mounts the driver here, and does not run ldconfig. Triton also looks for libcuda in LD_LIBRARY_PATH.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
# Triton compiles a small C launcher for each kernel. PyPI's torch brings Triton and CUDA's libraries.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
RUN pip install torch
COPY . /opt/source
RUN pip install /opt/source
USER 10001

FROM server AS cpu
# torch alone comes from the index of builds without CUDA.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-deps --index-url "$TORCH_INDEX" torch
COPY . /opt/source
RUN pip install /opt/source
USER 10001
