apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../cpu
components:
  - ../../parts/pooled
nameSuffix: -b
labels:
  - pairs: {cell: b}
    includeSelectors: true
