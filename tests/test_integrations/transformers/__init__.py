"""The experts inside transformers."""
