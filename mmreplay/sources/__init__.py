"""All that can be sampled: the protocol, its verbs, and the mixes."""
