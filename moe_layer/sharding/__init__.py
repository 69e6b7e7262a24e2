"""Which rank holds which experts: finding them in any model, and making other tools see it."""
