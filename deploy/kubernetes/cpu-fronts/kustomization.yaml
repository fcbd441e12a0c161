# The CPU cell, with fronts that scale on their own and with KV blocks kept on disks.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tercet
resources:
  - ../cpu
components:
  - ../parts/fronts
  - ../parts/disk-tier
