# A scheduler and two workers on this machine, with TLS. From the project's root:
#   deploy/make-certificates.sh ~/.bsvd-tls
#   export BSVD_TLS_DIR=~/.bsvd-tls BSVD_UID=$(id -u)
#   docker compose -f deploy/compose.yaml up --build
x-common: &common
  build: { context: .., dockerfile: deploy/Dockerfile }
  user: "${BSVD_UID:?Set BSVD_UID to the owner of the certificates}"
  working_dir: /tmp
  environment: { BSVD_TLS_DIR: /tls }
  volumes: ["${BSVD_TLS_DIR:?Set BSVD_TLS_DIR to a folder from make-certificates.sh}:/tls:ro"]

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
