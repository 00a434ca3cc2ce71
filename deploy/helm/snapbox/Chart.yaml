apiVersion: v2
name: snapbox
description: E2B-compatible sandboxes with checkpoints, on machines that have KVM
version: 0.2.0
kubeVersion: ">=1.25.0-0"
