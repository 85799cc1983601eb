"""Reading a checkpoint: its files, its config and its tensors."""
