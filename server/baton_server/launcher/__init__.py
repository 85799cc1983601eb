"""`baton serve`: it places the parts on the devices, starts them, and keeps them running."""
