"""Loads, binds and runs a compiled `Program`, without LLVM."""
