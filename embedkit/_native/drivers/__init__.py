"""What Python calls: each driver splits the work and runs the kernel body."""
