#!/bin/sh
# Usage: worker.sh [HOST [PORT [OPTION...]]]
# Starts one worker with all of this machine's cores, for the scheduler at HOST:PORT.
# With BSVD_GPU=1, starts one for each GPU instead. With BSVD_GPU=0, the worker uses no GPU.
set -eu
. "$(dirname "$0")/tls.sh"
host=${1:-127.0.0.1} port=${2:-8786}
shift $(($# < 2 ? $# : 2))
choose_scheme "$host"
# Left alone, a worker listens on every interface, even for a scheduler on loopback.
if [ "$host" = 127.0.0.1 ]; then
    set -- --host 127.0.0.1 "$@"
fi
case ${BSVD_GPU:-0} in
    0) kind= ;;
    1) kind=cuda ;;
    *) echo "BSVD_GPU must be 0 or 1, not '$BSVD_GPU'." >&2; exit 2 ;;
esac
exec dask $kind worker "$scheme://$host:$port" \
    --no-dashboard --dashboard-address 127.0.0.1:0 "$@"
