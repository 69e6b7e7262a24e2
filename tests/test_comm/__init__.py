"""Exchanges between ranks, their schedules and faults, and launching."""
