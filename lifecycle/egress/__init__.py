"""Joins the gateway to the store and the API. `lifecycle.egress.node.Egress` is the entry."""
