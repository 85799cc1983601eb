"""The router: it chooses workers, relays their answers, and retries or resumes when one fails."""
