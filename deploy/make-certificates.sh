#!/bin/sh
# Usage: make-certificates.sh DIR
# Makes one self-signed certificate, valid for a year, for a whole cluster. Its key is the
# cluster's password: copy DIR only to your own machines.
set -eu
folder=${1:?Usage: make-certificates.sh DIR}
if [ -e "$folder/key.pem" ]; then
    echo "$folder/key.pem exists. Delete it first if you mean to replace it." >&2
    exit 2
fi
umask 077
mkdir -p "$folder"
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 365 \
    -subj /CN=bsvd-dask -keyout "$folder/key.pem" -out "$folder/cert.pem"
