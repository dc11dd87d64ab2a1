apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: agentpool
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: agentpool}
