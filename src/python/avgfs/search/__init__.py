"""Choosing among candidate averages: the one search behind avgfs-sweep and avgfs.sweep."""
