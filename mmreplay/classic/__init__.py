"""Well-known replay classes, as thin adapters over a store: one module for each family."""

from mmreplay.classic import fifo, masked, rollout, text, windowed

__all__ = ["fifo", "masked", "rollout", "text", "windowed"]
