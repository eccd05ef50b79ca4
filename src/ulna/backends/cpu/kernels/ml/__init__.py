"""Kernels of classical machine learning: tree ensembles and support vector machines."""
