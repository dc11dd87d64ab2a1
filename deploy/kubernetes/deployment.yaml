apiVersion: apps/v1
kind: Deployment
metadata:
  name: agentpool
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: agentpool}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: agentpool}
    spec:
      # The pause before the signal, server.drain_timeout, and 25 s to stop what is left and close.
      terminationGracePeriodSeconds: 60
      automountServiceAccountToken: false
      enableServiceLinks: false
      shareProcessNamespace: true  # so that the pod's first process reaps what tools leave behind
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: agentpool}
      containers:
        - name: agentpool
          image: agentpool
          ports:
            - {name: http, containerPort: 8000}
          env:
            # Named, so that no pod starts without it, on a database of its own.
            - name: AGENTPOOL_DB
              valueFrom:
                secretKeyRef: {name: agentpool, key: AGENTPOOL_DB}
          envFrom:
            - secretRef: {name: agentpool}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readiness, port: http}
            periodSeconds: 2
            timeoutSeconds: 3
            failureThreshold: 2
          # Not /readiness: a restart would not bring the database back, and would end the runs that wait for it.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # A replica that drains refuses new runs, so the Service has to drop it first.
            preStop:
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: 500m, memory: 384Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: manifest, mountPath: /agents/agents.yml, subPath: agents.yml, readOnly: true}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - {name: manifest, configMap: {name: agentpool}}
        - {name: scratch, emptyDir: {}}
