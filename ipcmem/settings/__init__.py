"""What users write: addresses, names, sizes, durations and a pool's settings. Both sides read them alike."""
