"""What is settled before the first step: the job and its first weights."""
