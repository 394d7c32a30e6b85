"""How often `diagnose` names a planted cause first, and how often it alarms a healthy run."""
