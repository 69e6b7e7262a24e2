"""What is done to a whole model: freezing, adapters, reuse and merging."""
