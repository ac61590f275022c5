"""What the bytes of a store mean. docs/format.md is the specification."""
