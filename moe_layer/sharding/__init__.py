"""Who holds which experts: finding them in any model, their shards, and guards on wrappers."""
