"""What one node keeps for itself: the cache with its index, and the spool."""
