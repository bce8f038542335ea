"""What is remembered of each release, and how that bears on the next one."""
