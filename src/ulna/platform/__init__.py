"""Operating system services: memory, CPU features and threads."""
