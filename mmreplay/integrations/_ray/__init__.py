"""The parts of ShardedReplay."""
