# Source this on every machine, the client's too. With BSVD_TLS_DIR set to a folder from
# make-certificates.sh, it makes Dask encrypt every connection and accept only that certificate.
if [ -n "${BSVD_TLS_DIR:-}" ]; then
    export DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION=True
    export DASK_DISTRIBUTED__COMM__DEFAULT_SCHEME=tls
    export DASK_DISTRIBUTED__COMM__TLS__CA_FILE="$BSVD_TLS_DIR/cert.pem"
    for role in SCHEDULER WORKER CLIENT; do
        export "DASK_DISTRIBUTED__COMM__TLS__${role}__CERT=$BSVD_TLS_DIR/cert.pem"
        export "DASK_DISTRIBUTED__COMM__TLS__${role}__KEY=$BSVD_TLS_DIR/key.pem"
    done
fi

# Sets $scheme for a scheduler at host $1. Whoever reaches a scheduler or a worker can run code
# there, so only the loopback interface may go without TLS.
choose_scheme() {
    if [ -n "${BSVD_TLS_DIR:-}" ]; then
        scheme=tls
    elif [ "$1" = 127.0.0.1 ]; then
        scheme=tcp
    else
        echo "$1 needs TLS. Run make-certificates.sh DIR, and set BSVD_TLS_DIR=DIR." >&2
        exit 2
    fi
}
