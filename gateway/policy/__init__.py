"""Rules and the decisions that follow from them. No I/O."""

from gateway.policy.decisions import Decision, Limits, Policy, Request, decide

__all__ = ["Decision", "Limits", "Policy", "Request", "decide"]
