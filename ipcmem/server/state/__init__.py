"""What outlives a server: the journal and the stored descriptors."""
