"""Runs a schedule over the stacks."""
