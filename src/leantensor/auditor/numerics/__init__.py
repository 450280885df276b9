"""What rounding can explain, and how far a result is from that."""
