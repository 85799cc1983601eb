"""A step on a device: the rows' state, the block tables, the graphs and the draw."""
