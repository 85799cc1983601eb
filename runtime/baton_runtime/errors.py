"""How a part refuses to start: in one line, and with an exit code that tells a supervisor not to try again."""

STARTUP_EXIT_CODE = 2


class StartupError(Exception):
    """Starting again would not help. The process prints the message and exits with `STARTUP_EXIT_CODE`."""
