"""What keeps a block alive, and all that its destructor touches: records, fencers and mappings."""
