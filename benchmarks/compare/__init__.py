"""trainguard and its peers on the same faults and the same healthy recipes."""
