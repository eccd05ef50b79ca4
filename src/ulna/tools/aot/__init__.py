"""Compiles models ahead of time, to `.ulna` files."""
