"""What crosses a socket, and nothing else: API schemas, the handoff, cluster reports, token ids and errors."""
