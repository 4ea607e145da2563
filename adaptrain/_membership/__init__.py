"""Who is in the job: the launcher decides, and the workers ask it."""
