# A scheduler and two workers, with TLS and a shared volume at /data. Push the image where your
# nodes can pull it, and put its name under `image`. Then:
#   deploy/make-certificates.sh ~/.bsvd-tls
#   kubectl create secret generic bsvd-tls --from-file="$HOME/.bsvd-tls"
#   kubectl apply -f deploy/kubernetes.yaml
#   kubectl exec deployment/bsvd-client -- /deploy/with-tls.sh \
#       bsvd train /data/ratings --out /data/model.bsvd --scheduler tls://bsvd-scheduler:8786
# For S3, put AWS_ACCESS_KEY_ID and the like in a secret named bsvd-storage.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: bsvd-data
spec:
  # This needs a storage class that several nodes can mount. If your data is on S3, you can instead
  # delete this claim and make each volume named `data` an `emptyDir: {}`.
  accessModes: [ReadWriteMany]
  resources:
    requests: { storage: 100Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: bsvd-scheduler
spec:
  type: ClusterIP
  selector: { app: bsvd, role: scheduler }
  ports: [{ name: tls, port: 8786 }]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: bsvd-scheduler
spec:
  replicas: 1
  strategy: { type: Recreate } # two schedulers would split the workers between them
  selector:
    matchLabels: { app: bsvd, role: scheduler }
  template:
    metadata:
      labels: { app: bsvd, role: scheduler }
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: scheduler
          image: bsvd-dask
          imagePullPolicy: IfNotPresent
          command: [/deploy/scheduler.sh, 0.0.0.0]
          env: [{ name: BSVD_TLS_DIR, value: /tls }]
          resources:
            limits: { cpu: "1", memory: 2Gi }
          securityContext: { allowPrivilegeEscalation: false, capabilities: { drop: [ALL] } }
          volumeMounts:
            - { name: tls, mountPath: /tls, readOnly: true }
      volumes:
        - { name: tls, secret: { secretName: bsvd-tls, defaultMode: 288 } } # 0440
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: bsvd-worker
spec:
  replicas: 2
  selector:
    matchLabels: { app: bsvd, role: worker }
  template:
    metadata:
      labels: { app: bsvd, role: worker }
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: worker
          image: bsvd-dask
          imagePullPolicy: IfNotPresent
          command: [/deploy/worker.sh, bsvd-scheduler, "8786", --nthreads, "4", --memory-limit, 8GiB]
          env: [{ name: BSVD_TLS_DIR, value: /tls }]
          envFrom: [{ secretRef: { name: bsvd-storage, optional: true } }]
          resources:
            limits: { cpu: "4", memory: 8Gi }
          securityContext: { allowPrivilegeEscalation: false, capabilities: { drop: [ALL] } }
          volumeMounts:
            - { name: tls, mountPath: /tls, readOnly: true }
            - { name: data, mountPath: /data }
      volumes:
        - { name: tls, secret: { secretName: bsvd-tls, defaultMode: 288 } } # 0440
        - { name: data, persistentVolumeClaim: { claimName: bsvd-data } }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: bsvd-client
spec:
  replicas: 1
  selector:
    matchLabels: { app: bsvd, role: client }
  template:
    metadata:
      labels: { app: bsvd, role: client }
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        seccompProfile: { type: RuntimeDefault }
      # By default, Kubernetes does not apply fsGroup to a ReadWriteMany volume, which then belongs
      # to root. Where pods may not start as root, delete this and give the volume to user 1000.
      initContainers:
        - name: own-data
          image: bsvd-dask
          imagePullPolicy: IfNotPresent
          command: [sh, -c, "chown 1000:1000 /data || echo The storage must let user 1000 write."]
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL], add: [CHOWN] }
          volumeMounts:
            - { name: data, mountPath: /data }
      containers:
        - name: client
          image: bsvd-dask
          imagePullPolicy: IfNotPresent
          command: [sleep, infinity] # a place to run commands, which sees /data too
          env: [{ name: BSVD_TLS_DIR, value: /tls }]
          envFrom: [{ secretRef: { name: bsvd-storage, optional: true } }]
          resources:
            limits: { cpu: "1", memory: 4Gi }
          securityContext: { allowPrivilegeEscalation: false, capabilities: { drop: [ALL] } }
          volumeMounts:
            - { name: tls, mountPath: /tls, readOnly: true }
            - { name: data, mountPath: /data }
      volumes:
        - { name: tls, secret: { secretName: bsvd-tls, defaultMode: 288 } } # 0440
        - { name: data, persistentVolumeClaim: { claimName: bsvd-data } }
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: bsvd
spec:
  # A second barrier beside TLS: only pods with the label `app: bsvd` may connect.
  podSelector:
    matchLabels: { app: bsvd }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { app: bsvd }
