"""Reading: from a snapshot, through its maps and packs, to exact bytes."""
