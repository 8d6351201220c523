"""Plans how a node reaches the newest version: by patches, by repair, or by joining afresh."""
