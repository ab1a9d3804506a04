"""The parts of an update: its state, each rule's direction, and the step along it."""
