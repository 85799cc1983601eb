"""The wire between clients, routers and workers, and the settings that every part reads."""
