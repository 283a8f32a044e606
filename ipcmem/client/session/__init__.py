"""One process's standing with one daemon: its records, its mappings, and what a fork does to them."""
