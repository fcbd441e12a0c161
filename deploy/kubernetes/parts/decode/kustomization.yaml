# Workers that decode.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../worker
nameSuffix: -decode
labels:
  - pairs: {role: decode}
    includeSelectors: true
patches:
  - path: autoscaler.yaml
