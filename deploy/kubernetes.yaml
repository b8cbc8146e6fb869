# A cluster for the dask-kubernetes operator. Push the image where your nodes can pull it, then:
#   kubectl apply -f deploy/kubernetes.yaml
#   kubectl port-forward service/bsvd-scheduler 8786
# The operator speaks plain TCP, so the service stays inside the cluster, and the policy below
# admits only the cluster's own pods and the operator. It needs a network plug-in that enforces it.
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: bsvd
spec:
  worker:
    replicas: 2
    spec:
      containers:
        - name: worker
          image: bsvd-dask
          imagePullPolicy: IfNotPresent
          args: [dask, worker, --name, $(DASK_WORKER_NAME), --nthreads, "4", --memory-limit, 8GiB, --no-dashboard]
          resources:
            limits: { cpu: "4", memory: 8Gi }
  scheduler:
    spec:
      containers:
        - name: scheduler
          image: bsvd-dask
          imagePullPolicy: IfNotPresent
          args: [dask, scheduler]
          ports:
            - { name: tcp-comm, containerPort: 8786, protocol: TCP }
            - { name: http-dashboard, containerPort: 8787, protocol: TCP }
          readinessProbe:
            httpGet: { port: http-dashboard, path: /health }
    service:
      type: ClusterIP
      selector:
        dask.org/cluster-name: bsvd
        dask.org/component: scheduler
      ports:
        - { name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP }
        - { name: http-dashboard, port: 8787, targetPort: http-dashboard, protocol: TCP }
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: bsvd
spec:
  podSelector:
    matchLabels: { dask.org/cluster-name: bsvd }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { dask.org/cluster-name: bsvd }
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: dask-operator } # where the operator runs
