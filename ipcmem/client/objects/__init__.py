"""Taking an object apart and putting it together again, and the store."""
