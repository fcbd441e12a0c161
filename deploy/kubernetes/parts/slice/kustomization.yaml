# Makes the one worker of a kustomization span the four hosts of a v6e-16. List it after ../pods.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - replicas.yaml
configurations:
  - references.yaml
patches:
  - path: leader.yaml
    target: {kind: Deployment, name: worker.*}
  - path: autoscaler.yaml
    target: {kind: HorizontalPodAutoscaler, name: worker.*}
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
  - source: {kind: Deployment, name: worker, fieldPath: metadata.name}
    targets:
      - select: {kind: LeaderWorkerSet}
        fieldPaths: [metadata.name]
      - select: {kind: HorizontalPodAutoscaler, name: worker}
        fieldPaths: [spec.scaleTargetRef.name]
