# One node on each machine labelled snapbox/kvm=true. Create the Secret first: see docs/deploy.md.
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
      # SIGTERM pauses every sandbox, which must upload what has changed since its last checkpoint.
      terminationGracePeriodSeconds: 300
      containers:
        - name: snapbox
          image: snapbox:0.1.0
          imagePullPolicy: IfNotPresent
          args:
            - serve
            - --state-dir=/var/lib/snapbox/node
            # Both of these fit a pod with an IPv4 address as well as one with IPv6.
            - --host=[::]
            - --advertise=http://[$(POD_IP)]:8990
            - --vmm=$(SNAPBOX_VMM)
            - --policy=/etc/snapbox/policy.toml
          env:
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            # Not auto: a machine that has lost KVM must fail, and not fall back to emulation.
            - name: SNAPBOX_VMM
              value: firecracker
          envFrom:
            - secretRef:
                name: snapbox
          ports:
            - name: http
              containerPort: 8990
          securityContext:
            # For /dev/kvm, FUSE mounts, network namespaces and the jailer's control groups.
            privileged: true
          startupProbe:
            httpGet:
              path: /health
              port: http
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet:
              path: /health
              port: http
            periodSeconds: 2
            timeoutSeconds: 5
          # Not /health: that fails while the bucket is down, and a restart then would end frozen guests.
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
        # On the machine, so that the spool and the cache outlive a pod.
        - name: state
          hostPath:
            path: /var/lib/snapbox
            type: DirectoryOrCreate
        - name: firecracker
          hostPath:
            path: /opt/firecracker
            type: DirectoryOrCreate
        - name: policy
          configMap:
            name: snapbox-policy
---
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
