apiVersion: v1
kind: ConfigMap
metadata:
  name: probes-policy
data:
  policy.yaml: |
    probes: hf://your-org/your-probes@0123456789abcdef0123456789abcdef01234567
    mode: shadow
    routes:
      - name: medical_advice
        when: medical and advice
        respond: "Please take this to your doctor."
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: model-cache
spec:
  accessModes: [ReadWriteMany]  # The replicas share one download.
  resources:
    requests: {storage: 200Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm-probes
spec:
  replicas: 8
  selector:
    matchLabels: {app: vllm-probes}
  template:
    metadata:
      labels: {app: vllm-probes}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      containers:
        - name: server
          image: vllm-probes  # Built from deploy/Dockerfile.
          args: [your-org/your-model, --policy, /policy/policy.yaml, --audit-log, "-", --tensor-parallel-size, "2"]
          envFrom:
            - secretRef: {name: vllm-secrets}  # HF_TOKEN and VLLM_API_KEY
          ports:
            - containerPort: 8000
          resources:
            limits: {nvidia.com/gpu: 2}
          startupProbe:  # Answers only once the canaries have passed.
            httpGet: {path: /health, port: 8000}
            periodSeconds: 10
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /health, port: 8000}
          livenessProbe:  # Fails once the engine has died.
            httpGet: {path: /health, port: 8000}
            timeoutSeconds: 5
            failureThreshold: 6
          volumeMounts:
            - {name: cache, mountPath: /root/.cache}  # The model, the probes and vLLM's compiled graphs.
            - {name: policy, mountPath: /policy}  # Not subPath, which never sees an edit.
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: cache
          persistentVolumeClaim: {claimName: model-cache}
        - name: policy
          configMap: {name: probes-policy}
        - name: shared-memory
          emptyDir: {medium: Memory}
---
apiVersion: v1
kind: Service
metadata:
  name: vllm-probes
spec:
  selector: {app: vllm-probes}
  ports:
    - port: 8000
