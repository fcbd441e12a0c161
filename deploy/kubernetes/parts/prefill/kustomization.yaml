# Workers that prefill.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../worker
nameSuffix: -prefill
labels:
  - pairs: {role: prefill}
    includeSelectors: true
patches:
  - path: autoscaler.yaml
