"""The Jacobian's norm at the user's samples, by autograd. It proves nothing, and no proof imports it."""
