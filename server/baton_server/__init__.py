"""The router, the launcher and the `baton` command."""
