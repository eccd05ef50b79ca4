"""Ops of classical machine learning: trees, support vector machines, lookups, maps and text."""
