"""The one read path behind the tab, `read` and the command."""
