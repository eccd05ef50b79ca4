"""The compilation pipeline, from a model source to a specialization."""
