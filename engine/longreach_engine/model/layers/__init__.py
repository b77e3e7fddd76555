"""The parts that a block is made of. Each has a spec, which a family picks and which loads the part."""
