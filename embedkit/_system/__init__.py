"""Plumbing: files, sizes as text, and reading ahead. Nothing here is public."""
