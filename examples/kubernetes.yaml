# Prepare once into S3, on any node, and serve from there. docs/fleet.md explains it.
#
# Both use the image of examples/Dockerfile, so that the graphs are compiled by the versions that load them.
# Replace the image, the bucket and the service accounts, and make a secret `hub` with the key `token`.
apiVersion: batch/v1
kind: Job
metadata:
  name: prepare-llama
spec:
  backoffLimit: 4 # a new pod resumes the upload
  template:
    spec:
      restartPolicy: Never
      serviceAccountName: models-writer
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      containers:
        - name: prepare
          image: vllm-neuron-loader
          command: [neuron-prep, meta-llama/Meta-Llama-3-8B-Instruct]
          args: [--tp=2, --instance=inf2.xlarge, --compile=require, "--out=s3://my-bucket/llama"]
          env:
            - {name: HOME, value: /tmp}
            - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: hub, key: token}}}
          resources:
            limits: {memory: 48Gi} # for the compiler; converting takes 256 MiB
          securityContext: {readOnlyRootFilesystem: true}
          volumeMounts: [{name: cache, mountPath: /cache}, {name: tmp, mountPath: /tmp}]
      volumes: [{name: cache, emptyDir: {}}, {name: tmp, emptyDir: {}}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: llama
spec:
  replicas: 2
  selector:
    matchLabels: {app: llama}
  template:
    metadata:
      labels: {app: llama}
    spec:
      serviceAccountName: models-reader
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      containers:
        - name: serve
          image: vllm-neuron-loader
          # Until the Job has ended this fails, and the pod is started again.
          command: [neuron-prep, serve, "s3://my-bucket/llama", --cached-only]
          env: [{name: HOME, value: /tmp}]
          ports: [{containerPort: 8000}]
          readinessProbe:
            httpGet: {path: /health, port: 8000}
          resources:
            limits: {aws.amazon.com/neuron: 1}
          securityContext: {readOnlyRootFilesystem: true}
          volumeMounts: [{name: cache, mountPath: /cache}, {name: tmp, mountPath: /tmp}]
      # With a hostPath for the cache, a node fetches NxD Inference's rank files once for all its pods.
      volumes: [{name: cache, emptyDir: {}}, {name: tmp, emptyDir: {}}]
