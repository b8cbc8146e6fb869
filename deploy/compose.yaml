# A scheduler and two workers on this machine, with TLS. From the project's root:
#   deploy/make-certificates.sh ~/.bsvd-tls
#   export BSVD_TLS_DIR=~/.bsvd-tls BSVD_UID=$(id -u) BSVD_DATA_DIR=/path/to/your/files
#   docker compose -f deploy/compose.yaml up --build --detach
#   docker compose -f deploy/compose.yaml run --rm client \
#       bsvd train ratings --out model.bsvd --scheduler tls://scheduler:8786
x-common: &common
  build: { context: .., dockerfile: deploy/Dockerfile }
  user: "${BSVD_UID:?Set BSVD_UID to the owner of the certificates}"
  environment:
    - BSVD_TLS_DIR=/tls
    - FSSPEC_S3 # fsspec's options for S3, passed on if they are set
  volumes:
    - "${BSVD_TLS_DIR:?Set BSVD_TLS_DIR to a folder from make-certificates.sh}:/tls:ro"
    - "${BSVD_DATA_DIR:-data}:/data"

services:
  scheduler:
    <<: *common
    command: [/deploy/scheduler.sh, 0.0.0.0]
    ports: ["127.0.0.1:8786:8786"]
  worker:
    <<: *common
    command: [/deploy/worker.sh, scheduler]
    depends_on: [scheduler]
    deploy: { replicas: 2 }
  client:
    <<: *common
    profiles: [client]

volumes:
  data: {} # used if BSVD_DATA_DIR is not set
