"""What every guest sees of its network. It is the same on all nodes, so a snapshot runs on any."""

TAP = "tap0"
PREFIX_LENGTH = 30
GUEST_ADDRESS = "169.254.0.21"
GUEST_MAC = "06:00:a9:fe:00:15"
GATEWAY_ADDRESS = "169.254.0.22"
GATEWAY_MAC = "06:00:a9:fe:00:16"
