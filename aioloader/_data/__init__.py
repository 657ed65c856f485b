"""What a sample is: the public dataset classes, and the tree of nodes that the engine reads."""
