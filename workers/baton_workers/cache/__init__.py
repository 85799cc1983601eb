"""The process that owns a device's pages, and the client that workers reach it with. Imports no torch."""
