"""What the formats share, whatever kind of file holds their arrays."""
