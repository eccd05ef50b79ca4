"""Input decoding, inspection, comparison, benchmarking and batch jobs, built on `Model`."""
