"""Describes a compiled model, and the devices of the host."""
