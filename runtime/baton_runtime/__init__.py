"""What every part runs on: settings and flags, processes, HTTP serving, request bodies and logs."""
