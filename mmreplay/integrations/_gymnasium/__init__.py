"""The parts of Record and RecordVector."""
