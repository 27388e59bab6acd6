"""What a network costs, layer by layer: parameters, multiply-adds and measured time."""
