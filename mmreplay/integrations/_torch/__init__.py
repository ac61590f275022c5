"""The parts of ReplayDataset."""
