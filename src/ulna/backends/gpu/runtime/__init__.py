"""Opens adapters, and runs compiled shaders on them through wgpu."""
