"""What a network costs, layer by layer: shapes, parameters and multiply-adds."""
