# Built from deploy/Containerfile, and pushed by you.
image: snapbox:0.2.0
imagePullPolicy: IfNotPresent
imagePullSecrets: []

bucket:
  # s3://BUCKET/PREFIX, made once with `snapstore init`.
  url: ""
  region: ""
  # For a server other than AWS.
  endpoint: ""

# A Secret whose keys are the nodes' variables: SNAPBOX_API_KEY, SNAPBOX_SECRET_KEY and any others.
existingSecret: ""
# Or the same variables as values, of which the chart makes a Secret. Helm keeps a copy with each revision.
secrets: {}
# Variables that are no secret.
env: {}

# PostgreSQL: a Secret, and its key that holds the URL. Without one, records are kept in the bucket.
database:
  existingSecret: ""
  key: url

# The operator's egress policy: --set-file policy.text=FILE. A change replaces the pods one at a time.
policy:
  text: |
    version = 1
    default = []
  # Or a ConfigMap with the key policy.toml.
  existingConfigMap: ""

# There is no auto: a machine that has lost KVM must fail, and not fall back to emulation.
vmm: firecracker
# Keeps VMs inside the pod's cgroup, so that `resources` covers them. Needs cgroup v2.
ownCgroup: true
# For each guest. An empty value is no limit.
guest:
  diskRate: 200M
  diskIops: 10000
  networkRate: 100M
# More options of `snapbox serve`, such as --warm=base=4.
extraArgs: []

# Folders of the machine. The state is there so that the spool and the cache outlive a pod.
hostPaths:
  state: /var/lib/snapbox
  firecracker: /opt/firecracker

# With 0, a DaemonSet runs a node on every selected machine. Otherwise a Deployment runs this many, on a machine each.
replicas: 0
nodeSelector:
  snapbox/kvm: "true"
tolerations: []
# Of the node and all its guests.
resources:
  requests:
    cpu: 1
    memory: 2Gi
# SIGTERM pauses every sandbox, which must upload what has changed since its last checkpoint.
drainSeconds: 300

priority:
  # An existing PriorityClass, or else a value for one that the chart makes. With neither, pods have the default.
  className: ""
  value: 1000000

# Evictions take one node at a time. It needs `replicas`, since Kubernetes does not drain a DaemonSet's pods.
disruptionBudget: false

serviceAccount:
  create: true
  annotations: {}

# With wildcard DNS, callers need only E2B_DOMAIN, and guests' ports get names of their own.
domain: ""
ingress:
  enabled: false
  className: ""
  # One name for everything, in place of *.DOMAIN or beside it.
  host: ""
  tlsSecret: ""
  annotations: {}

# Pods always have the prometheus.io annotations. These two need the Prometheus Operator.
metrics:
  podMonitor: false
  alerts: false
  # By which the operator selects them.
  labels: {}
