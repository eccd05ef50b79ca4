"""The supported instruction sets, and the selection of one for the host."""
