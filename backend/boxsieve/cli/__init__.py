"""The `boxsieve` command."""
