"""Who holds which experts, and what wrappers make of them."""
