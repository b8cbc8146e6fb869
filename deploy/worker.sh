#!/bin/sh
# Usage: worker.sh [HOST [PORT [OPTION...]]]
# Starts one worker with all of this machine's cores, for the scheduler at HOST:PORT.
# With BSVD_GPU=1, starts one for each GPU instead.
set -eu
. "$(dirname "$0")/tls.sh"
host=${1:-127.0.0.1} port=${2:-8786}
shift $(($# < 2 ? $# : 2))
choose_scheme "$host"
# Left alone, a worker listens on every interface, even for a scheduler on loopback.
if [ "$host" = 127.0.0.1 ]; then
    set -- --host 127.0.0.1 "$@"
fi
exec dask ${BSVD_GPU:+cuda} worker "$scheme://$host:$port" \
    --no-dashboard --dashboard-address 127.0.0.1:0 "$@"
