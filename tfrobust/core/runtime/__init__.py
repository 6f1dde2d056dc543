"""Access to the machine: CPU features, GPU memory, threads, temporary files and progress output."""
