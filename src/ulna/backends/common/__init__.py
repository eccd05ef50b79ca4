"""Compiler passes and data structures that the cpu and gpu backends share."""
