#!/bin/sh
# Usage: scheduler.sh [HOST [PORT [OPTION...]]]
# Starts a scheduler on 127.0.0.1:8786. Any other HOST needs BSVD_TLS_DIR.
set -eu
. "$(dirname "$0")/tls.sh"
host=${1:-127.0.0.1} port=${2:-8786}
shift $(($# < 2 ? $# : 2))
choose_scheme "$host"
exec dask scheduler --host "$host" --port "$port" --protocol "$scheme" \
    --dashboard-address 127.0.0.1:0 "$@"
