# Workers that prefill, each on a slice of several hosts.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../prefill
components:
  - ../pods
  - ../slice
