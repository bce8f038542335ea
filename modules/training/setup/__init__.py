"""What is settled before the first step: the job, its downloads and its first weights."""
