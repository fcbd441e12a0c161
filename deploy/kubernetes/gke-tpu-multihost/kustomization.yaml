# A cell on GKE whose workers each span the four hosts of a v6e-16. It needs the LeaderWorkerSet controller.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tercet
resources:
  - ../parts/cell
  - ../parts/worker
  - replicas.yaml
components:
  - ../parts/pods
configMapGenerator:
  - name: cell
    behavior: merge
    literals:
      - TERCET_MODEL=meta-llama/Llama-3.1-70B-Instruct
configurations:
  - references.yaml
patches:
  - path: leader.yaml
  - path: autoscaler.yaml
# The leader is an ordinary worker's pod, so that Deployment is only a pattern and is not applied.
replacements:
  - source: {kind: Deployment, name: worker, fieldPath: spec.template}
    targets:
      - select: {kind: LeaderWorkerSet}
        fieldPaths: [spec.leaderWorkerTemplate.leaderTemplate]
  - source: {kind: Deployment, name: worker, fieldPath: spec.template.spec.nodeSelector}
    targets:
      - select: {kind: LeaderWorkerSet}
        fieldPaths: [spec.leaderWorkerTemplate.workerTemplate.spec.nodeSelector]
  - source: {kind: Deployment, name: worker, fieldPath: spec.template.spec.containers.0.resources}
    targets:
      - select: {kind: LeaderWorkerSet}
        fieldPaths: [spec.leaderWorkerTemplate.workerTemplate.spec.containers.0.resources]
