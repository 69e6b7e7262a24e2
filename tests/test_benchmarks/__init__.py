"""The programs in benchmarks/."""
