"""What the engine is asked: the Jacobian's norm, its entries, its longest row, and a classifier's margins."""
