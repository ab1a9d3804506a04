"""Tells the user how a run goes."""
