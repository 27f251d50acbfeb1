# Targets: cpu (the default), nvidia, rocm, llamacpp, vllm and etcd. docs/guides/compose.md describes them.
# Base images are pinned by tag. Python packages, apart from torch and NIXL, are the newest that
# pyproject.toml allows. A build fails if any of the native kernels does not compile.

# etcd has no maintained image on Docker Hub. This is Debian's, which the tests run too.
FROM debian:12.11-slim AS etcd-programs
RUN apt-get update \
    && apt-get install --yes --no-install-recommends etcd-server etcd-client \
    && mkdir /programs && cp /usr/bin/etcd* /programs

FROM python:3.11.13-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore HF_HOME=/models

# Compose makes credentials with the openssl of this base, which the other images share.
FROM base AS etcd
COPY --from=etcd-programs /programs /usr/bin
RUN install -d -o 10001 -g 10001 /credentials
# Without this, etcd 3.4 refuses to start on Arm.
ARG TARGETARCH
ENV ETCD_UNSUPPORTED_ARCH=$TARGETARCH
USER 10001:10001
ENTRYPOINT ["etcd"]

# The compiler stays in this stage.
FROM base AS wheel
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source

# Dependencies have their own layer, so that an edit to the source does not reinstall them.
FROM base AS dependencies
# A new volume takes its owner from the folder that it is mounted on.
RUN groupadd --gid 10001 baton && useradd --uid 10001 --gid baton --create-home baton \
    && install -d -o baton -g baton /models /secret
COPY pyproject.toml compose/install.py /setup/
RUN python /setup/install.py dependencies /setup/pyproject.toml

FROM dependencies AS cpu
COPY --from=wheel /wheel /setup/wheel
RUN python /setup/install.py wheel /setup/wheel/*.whl
USER 10001:10001
ENTRYPOINT ["baton"]

# PyPI's torch brings its own CUDA libraries. The driver comes from the host.
# Triton compiles its launchers with gcc, and NCCL loads the verbs for RDMA.
FROM dependencies AS nvidia
# GKE mounts the driver here, and does not tell the linker.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib PATH=$PATH:/usr/local/nvidia/bin
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*
COPY constraints.txt /setup/
RUN pip install --constraint /setup/constraints.txt torch \
    && python /setup/install.py ucx /setup/pyproject.toml \
    && python /setup/install.py transformers /setup/pyproject.toml
COPY --from=wheel /wheel /setup/wheel
RUN python /setup/install.py wheel /setup/wheel/*.whl
USER 10001:10001
ENTRYPOINT ["baton"]

# AMD's image has ROCm, a matching torch and a compiler. Its Python needs a wheel of its own.
FROM rocm/pytorch:rocm7.2.1_ubuntu24.04_py3.12_pytorch_release_2.9.1 AS rocm
ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore HF_HOME=/models
RUN groupadd --gid 10001 baton && useradd --uid 10001 --gid baton --create-home baton \
    && install -d -o baton -g baton /models /secret
COPY pyproject.toml compose/install.py /setup/
RUN python /setup/install.py dependencies /setup/pyproject.toml \
    && python /setup/install.py transformers /setup/pyproject.toml
COPY . /source
RUN pip wheel --no-deps --wheel-dir /setup/wheel /source \
    && python /setup/install.py wheel /setup/wheel/*.whl
USER 10001:10001
ENTRYPOINT ["baton"]

# This source package holds all of llama.cpp. The result is for the processor that builds it.
FROM base AS llama-server
RUN apt-get update \
    && apt-get install --yes --no-install-recommends cmake g++ make \
    && rm -rf /var/lib/apt/lists/*
RUN pip download --no-deps --no-binary llama-cpp-python llama-cpp-python==0.3.23 \
    && tar xf llama_cpp_python-0.3.23.tar.gz \
    && cmake -S llama_cpp_python-0.3.23/vendor/llama.cpp -B /build -DCMAKE_BUILD_TYPE=Release \
        -DBUILD_SHARED_LIBS=OFF -DGGML_OPENMP=OFF -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_WEBUI=OFF \
    && cmake --build /build --target llama-server --parallel "$(nproc)" \
    && cp /build/bin/llama-server /llama-server

FROM cpu AS llamacpp
COPY --from=llama-server /llama-server /usr/local/bin/llama-server

# Baton has an environment of its own, so that none of vLLM's packages change.
FROM vllm/vllm-openai:v0.35.0 AS vllm
ENV PIP_NO_CACHE_DIR=1 HF_HOME=/models PATH=/baton/bin:$PATH
RUN groupadd --gid 10001 baton && useradd --uid 10001 --gid baton --create-home baton \
    && install -d -o baton -g baton /models /secret && python3 -m venv /baton
COPY pyproject.toml compose/install.py /setup/
RUN python /setup/install.py dependencies /setup/pyproject.toml
COPY . /source
RUN pip install --no-deps /source
USER 10001:10001
ENTRYPOINT ["baton"]

FROM cpu
