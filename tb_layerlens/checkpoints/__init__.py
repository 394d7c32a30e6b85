"""Weight files of other tools, read without those tools. One format a file."""
