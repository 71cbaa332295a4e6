apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: evenkeel
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: evenkeel }
