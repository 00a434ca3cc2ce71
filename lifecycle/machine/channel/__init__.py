"""The host's end of the channel to a guest's agent: multiplexed, flow-controlled, resumable streams."""

from lifecycle.machine.channel.channel import Channel, Completed
from lifecycle.machine.channel.errors import AgentTimeout, ChannelError, GuestError
from lifecycle.machine.channel.settings import GUEST_NETWORK, GuestSettings, Network
from lifecycle.machine.channel.stream import Stream

__all__ = [
    "GUEST_NETWORK",
    "AgentTimeout",
    "Channel",
    "ChannelError",
    "Completed",
    "GuestError",
    "GuestSettings",
    "Network",
    "Stream",
]
