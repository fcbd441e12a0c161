# A cell has a namespace to itself, so a second cell is the same manifests under another name.
# Only the cells of one inference pool share one (see ../../gateway).
apiVersion: v1
kind: Namespace
metadata:
  name: tercet
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
