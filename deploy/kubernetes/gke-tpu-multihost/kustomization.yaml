# A cell on GKE whose workers each span the four hosts of a v6e-16. It needs the LeaderWorkerSet controller.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tercet
resources:
  - ../parts/cell
  - ../parts/worker
components:
  - ../parts/pods
  - ../parts/slice
configMapGenerator:
  - name: cell
    behavior: merge
    literals:
      - TERCET_MODEL=meta-llama/Llama-3.1-70B-Instruct
patches:
  - path: autoscaler.yaml
  - target: {kind: LeaderWorkerSet}
    patch: |-
      - op: add
        path: /spec/leaderWorkerTemplate/leaderTemplate/spec/containers/0/args/-
        value: --max-model-len=4K
