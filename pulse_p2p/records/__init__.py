"""Keys, invites, layouts, manifests and the rules for trusting them. Nothing here does I/O."""
