#!/bin/sh
# Usage: with-tls.sh COMMAND [ARGUMENT...]
# Runs a client, such as bsvd, with the TLS settings of tls.sh.
set -eu
. "$(dirname "$0")/tls.sh"
exec "$@"
