"""What writers and readers share: names, statistics and their encoding."""
