"""The pools: their registration, and the memory that they take and give back."""
