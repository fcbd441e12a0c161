apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../cpu
components:
  - ../../parts/pooled
nameSuffix: -a
labels:
  - pairs: {cell: a}
    includeSelectors: true
