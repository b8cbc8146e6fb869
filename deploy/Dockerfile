# From the project's root:
#   docker build -f deploy/Dockerfile -t bsvd-dask .
#   docker build -f deploy/Dockerfile -t bsvd-dask:gpu --build-arg EXTRAS='[gpu]' .
# The GPU image takes CUDA from wheels. Its host needs the driver and NVIDIA's container toolkit.
FROM python:3.12-slim
ARG EXTRAS=""

COPY pyproject.toml README.md /src/
COPY bsvd_dask /src/bsvd_dask
RUN pip install --no-cache-dir "/src${EXTRAS}" && rm -r /src && useradd --create-home --uid 1000 bsvd
COPY deploy/*.sh /deploy/

USER 1000
WORKDIR /home/bsvd
# Compose may run the image as another user, who has no home.
ENV NUMBA_CACHE_DIR=/tmp/numba CUPY_CACHE_DIR=/tmp/cupy
CMD ["bsvd", "--help"]
