# This runs 1P1D on CPUs, with KubeRay 1.6 or later. It was never launched: see README.md.
# Build deploy/Dockerfile, push it, and put its name wherever splitflash:0.1.0 stands. Then:
#
#   kubectl create secret generic splitflash --from-literal=api-key="$(openssl rand -hex 32)" \
#     --from-literal=auth_token="$(openssl rand -hex 32)"
#   kubectl apply -f deploy/kuberay.yaml
#
# For GPUs, see README.md. Two pods without RDMA would send their KV over TCP, even on one host.
apiVersion: v1
kind: ConfigMap
metadata:
  name: splitflash
data:
  config.yaml: |
    host: 0.0.0.0
    device: cpu
    cluster:
      ray_address: auto
      port_range: 20000-20100
      placement_timeout_s: 900  # a worker's node may first have to pull the image
      drain_timeout_s: 30
    # Keep `replicas` equal to the group's, and `threads` to its CPU limit.
    prefill: {replicas: 1, threads: 4, resources: {prefill: 1}}
    decode: {replicas: 1, threads: 4, resources: {decode: 1}}
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: splitflash
spec:
  # This must be the image's Ray. From 2.53 on, KubeRay probes Ray over HTTP. Before that it used
  # wget, which the image lacks.
  rayVersion: 2.61.0
  authOptions: {mode: token, secretName: splitflash}  # Ray starts no node without a token
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"
      object-store-memory: &store "100000000"  # no tensor goes through it
    template:
      metadata: &member
        labels: {app.kubernetes.io/part-of: splitflash}
      spec:
        automountServiceAccountToken: false
        containers:
          - name: ray
            image: &image splitflash:0.1.0
            securityContext: &unprivileged
              runAsNonRoot: true
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
              seccompProfile: {type: RuntimeDefault}
            resources:
              limits: {cpu: "1", memory: 4Gi}
  workerGroupSpecs:
    - groupName: prefill
      replicas: 1
      minReplicas: 0
      maxReplicas: 8
      rayStartParams:
        resources: '"{\"prefill\": 1}"'  # KubeRay pastes it into a shell command
        object-store-memory: *store
      template: &worker
        metadata: *member
        spec:
          automountServiceAccountToken: false
          containers:
            - name: ray
              image: *image
              securityContext: *unprivileged
              resources:
                limits: {cpu: "4", memory: 6Gi}
    - groupName: decode
      replicas: 1
      minReplicas: 0
      maxReplicas: 8
      rayStartParams:
        resources: '"{\"decode\": 1}"'
        object-store-memory: *store
      template: *worker
---
# The router must run on a Ray node, so its pod joins as one that takes no work. Since it is not the
# head, it can restart without restarting Ray, and its own node stays up while it drains.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: splitflash
spec:
  replicas: 1  # a router owns its workers, so a second would wait for their resources
  strategy: {type: Recreate}  # for the same reason
  selector:
    matchLabels: {app.kubernetes.io/name: splitflash-router}
  template:
    metadata:
      labels: {app.kubernetes.io/name: splitflash-router, app.kubernetes.io/part-of: splitflash}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60  # longer than the drain
      containers:
        - name: router
          image: splitflash:0.1.0
          command: [bash, -ec]
          args:
            - |
              head=splitflash-head-svc:6379
              until ray health-check --address $head; do sleep 5; done
              ray start --address=$head --num-cpus=0 --num-gpus=0 --object-store-memory=100000000
              exec splitflash serve --config /etc/splitflash/config.yaml
          env:
            - name: SPLITFLASH_API_KEY
              valueFrom:
                secretKeyRef: {name: splitflash, key: api-key}
            - name: RAY_AUTH_TOKEN
              valueFrom:
                secretKeyRef: {name: splitflash, key: auth_token}
          ports:
            - {name: http, containerPort: 8000}
          # /health fails during a failover, which a restart would only make longer.
          startupProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 10
            failureThreshold: 180  # it waits for the head, and downloads the model
          livenessProbe:
            httpGet: {path: /live, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          resources:
            limits: {cpu: "2", memory: 4Gi}
          volumeMounts:
            - {name: config, mountPath: /etc/splitflash}
            - {name: models, mountPath: /home/splitflash/.cache}  # kept when the container restarts
      volumes:
        - {name: config, configMap: {name: splitflash}}
        - {name: models, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: splitflash
spec:
  selector: {app.kubernetes.io/name: splitflash-router}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# Ray's ports run code, and the workers' UCX ports ask for no token. So only the API is open to
# other pods. This needs a network plug-in that enforces policies, and does not cover RDMA.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: splitflash
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: splitflash}
  policyTypes: [Ingress]
  ingress:
    - from:  # on every port, since Ray picks some at random
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: splitflash}
    - ports:
        - {protocol: TCP, port: 8000}
