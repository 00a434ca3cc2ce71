"""A deduplicating delta store for the memory and disks of microVMs."""
