"""What is done to a whole model: freezing, adapters, reusing packs and merging MLPs."""
