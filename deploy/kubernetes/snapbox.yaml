---
# Source: snapbox/templates/service.yaml
apiVersion: v1
kind: Service
metadata:
  name: snapbox
spec:
  selector:
    app.kubernetes.io/name: snapbox
  ports:
    - name: http
      port: 8990
      targetPort: http

---
# Source: snapbox/templates/nodes.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: snapbox
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: snapbox
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
  template:
    metadata:
      labels:
        app.kubernetes.io/name: snapbox
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8990"
    spec:
      nodeSelector:
        snapbox/kvm: "true"
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 300
      containers:
        - name: snapbox
          image: "snapbox:0.2.0"
          imagePullPolicy: IfNotPresent
          args:
            - serve
            - --state-dir=/var/lib/snapbox/node
            # Both of these fit a pod with an IPv4 address as well as one with IPv6.
            - --host=[::]
            - --advertise=http://[$(POD_IP)]:8990
            - --vmm=$(SNAPBOX_VMM)
            - --policy=/etc/snapbox/policy.toml
            - --own-cgroup
          env:
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            - name: SNAPBOX_VMM
              value: firecracker
          envFrom:
            - secretRef:
                name: "snapbox"
          ports:
            - name: http
              containerPort: 8990
          securityContext:
            # For /dev/kvm, FUSE mounts, network namespaces and cgroups.
            privileged: true
          readinessProbe:
            httpGet:
              path: /health
              port: http
            periodSeconds: 2
            timeoutSeconds: 5
          # Not /health: that fails while the bucket is down or the disk is full, which no restart mends.
          startupProbe:
            httpGet:
              path: /metrics
              port: http
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            httpGet:
              path: /metrics
              port: http
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          volumeMounts:
            - name: state
              mountPath: /var/lib/snapbox
            - name: firecracker
              mountPath: /opt/firecracker
              readOnly: true
            - name: policy
              mountPath: /etc/snapbox
              readOnly: true
      volumes:
        - name: state
          hostPath:
            path: "/var/lib/snapbox"
            type: DirectoryOrCreate
        - name: firecracker
          hostPath:
            path: "/opt/firecracker"
            type: DirectoryOrCreate
        - name: policy
          configMap:
            name: "snapbox-policy"
