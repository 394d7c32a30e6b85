"""What each view of the tab needs, as plain data."""
