"""The layers that only DeepSeek-V4 has."""
