apiVersion: v1
kind: Service
metadata:
  name: agentpool
spec:
  selector: {app.kubernetes.io/name: agentpool}
  ports:
    - {name: http, port: 8000, targetPort: http}
