"""Turns measurements into event files and snapshots."""
