"""Who is connected, who has died, and what a death leaves to do."""
