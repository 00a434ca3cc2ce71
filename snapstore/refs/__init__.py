"""What refers to snapshots: branches, pins, and the handshake that keeps them safe from gc."""
