"""Text generation with decoder-only language models."""
