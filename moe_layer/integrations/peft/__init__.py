"""PEFT's format for our adapters, and our low-rank path for PEFT's. Importing this does not import
PEFT."""
