"""The `embedkit` command."""
