"""Where a job's model comes from, and how the trained one goes back into that form."""
