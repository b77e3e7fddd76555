apiVersion: apps/v1
kind: Deployment
metadata:
  name: longreach
spec:
  replicas: 2
  progressDeadlineSeconds: 3600
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # so that an update needs no spare GPU
  selector:
    matchLabels: {app.kubernetes.io/name: longreach}
  template:
    metadata:
      labels: {app.kubernetes.io/name: longreach}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      enableServiceLinks: false # the Service would set LONGREACH_PORT to a URL
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60 # preStop takes 5, and the server stops within 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: longreach
          envFrom:
            - configMapRef: {name: longreach}
            - secretRef: {name: longreach, optional: true} # HF_TOKEN and LONGREACH_API_KEY
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits: {nvidia.com/gpu: 1} # set in kustomization.yaml
          startupProbe: # an hour, for the download
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 720
          readinessProbe: # /health fails once the engine has made no progress for 25 s
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          livenessProbe: # two minutes in which to recover, since a restart loses the KV in memory
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 12
          lifecycle:
            preStop: # the endpoint picker needs a moment to learn that the pod is going
              exec: {command: [sleep, "5"]}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: data, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}} # for NCCL's buffers between ranks
---
apiVersion: v1
kind: Service
metadata:
  name: longreach
spec:
  selector: {app.kubernetes.io/name: longreach}
  ports:
    - {name: http, port: 8000, targetPort: http}
