# A cell on GKE with prefill and decode apart, whose workers each span the four hosts of a v6e-16.
# It needs the LeaderWorkerSet controller. Each host sends its own chips' KV blocks to the host that needs them.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tercet
resources:
  - ../parts/cell
  - ../parts/slice-prefill
  - ../parts/slice-decode
components:
  - ../parts/pods
configMapGenerator:
  - name: cell
    behavior: merge
    literals:
      - TERCET_MODEL=meta-llama/Llama-3.1-70B-Instruct
patches:
  - target: {kind: LeaderWorkerSet}
    patch: |-
      - op: add
        path: /spec/leaderWorkerTemplate/leaderTemplate/spec/containers/0/args/-
        value: --max-model-len=128K
