#!/usr/bin/env bash
# Gives a cell's namespace its keys and certificates, and keeps them in FOLDER.
# Usage: create-secrets.sh NAMESPACE FOLDER. Run it again to renew the certificates; the keys stay.
set -euo pipefail
umask 077
namespace=${1:?give a namespace and a folder} folder=${2:?give a namespace and a folder}

"$(dirname "$0")/../make-certificates.sh" "$folder"
mkdir -p "$folder/keys"
for key in api-key metrics-key cell-key ray-token; do
  [[ -s $folder/keys/$key ]] || openssl rand -hex 24 | tr -d '\n' >"$folder/keys/$key"
done
if [[ -n ${HF_TOKEN:-} ]]; then
  printf %s "$HF_TOKEN" >"$folder/keys/hf-token"
fi

apply() {
  kubectl create "$@" --dry-run=client --output=yaml | kubectl apply --server-side --filename=-
}

apply namespace "$namespace"
apply secret generic keys --namespace="$namespace" --from-file="$folder/keys"
for role in scheduler worker drafter; do
  apply secret generic "$role-tls" --namespace="$namespace" --from-file="$folder/$role"
done
# The name front-tls is that of the certificate that clients see.
apply secret generic front-role-tls --namespace="$namespace" --from-file="$folder/front"
