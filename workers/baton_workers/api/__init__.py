"""A worker's HTTP side. A request goes through app, service, prompts, plan, answer and choices, in that order."""
