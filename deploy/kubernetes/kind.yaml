# Two workers that each run a node: kind create cluster --config deploy/kubernetes/kind.yaml
kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
nodes:
  - role: control-plane
  - role: worker
    labels:
      snapbox/kvm: "true"
  - role: worker
    labels:
      snapbox/kvm: "true"
