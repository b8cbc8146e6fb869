# From the project's root:
#   docker build -f deploy/Dockerfile -t bsvd-dask .
#   docker build -f deploy/Dockerfile -t bsvd-dask:gpu --build-arg EXTRAS='[gpu]' .
# The GPU image takes CUDA from wheels. Its host needs the driver and NVIDIA's container toolkit.
# Mount your files at /data:
#   docker run --rm -u $(id -u) -v "$PWD:/data" bsvd-dask bsvd train ratings.csv --out model.bsvd
FROM python:3.12-slim
ARG EXTRAS=""

COPY pyproject.toml README.md /src/
COPY bsvd_dask /src/bsvd_dask
RUN pip install --no-cache-dir "/src${EXTRAS}" "/src[s3]" && rm -r /src \
    && useradd --create-home --uid 1000 bsvd && install -d -m 1777 /data
COPY deploy/*.sh /deploy/

USER 1000
WORKDIR /data
# The image may run as another user, who has no home.
ENV NUMBA_CACHE_DIR=/tmp/numba CUPY_CACHE_DIR=/tmp/cupy
ENTRYPOINT ["/deploy/with-tls.sh"]
CMD ["bsvd", "--help"]
