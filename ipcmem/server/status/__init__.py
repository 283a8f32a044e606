"""The daemon's figures, for its commands and for Prometheus."""
