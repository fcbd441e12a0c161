#!/usr/bin/env bash
# Makes an authority for one cell, and a folder for each role's --cell-tls-dir.
# Usage: make-certificates.sh FOLDER. Run it again to renew the roles' certificates under the same authority.
set -euo pipefail
umask 077
mkdir -p "${1:?give a folder}"
cd "$1"

new_certificate() {
  openssl req -x509 -config /dev/null -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc "$@"
}

if [[ ! -f ca.key ]]; then
  new_certificate -keyout ca.key -out ca.crt -days 3650 -subj "/CN=Tercet cell" \
    -addext basicConstraints=critical,CA:true -addext keyUsage=critical,keyCertSign
fi
for role in scheduler front worker drafter; do
  mkdir -p "$role"
  cp ca.crt "$role/"
  new_certificate -keyout "$role/tls.key" -out "$role/tls.crt" -days 365 -subj "/CN=$role" \
    -CA ca.crt -CAkey ca.key -addext "subjectAltName=DNS:$role.tercet.internal" \
    -addext extendedKeyUsage=serverAuth,clientAuth
done
