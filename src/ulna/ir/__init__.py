"""The graph and its types. Import from the submodules: a warm start loads only a few of them."""
