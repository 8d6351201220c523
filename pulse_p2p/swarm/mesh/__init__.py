"""Who a node's neighbours are: whom to dial, whom to be introduced to, and whom to let go."""
