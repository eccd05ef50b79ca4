"""Runs a model on a directory of files and writes a table, locally or on a Ray cluster."""

from ulna._pickle_v1 import provide_pickled_names

provide_pickled_names("ulna.tools.batch")
