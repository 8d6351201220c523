"""From logits to tokens, in a way that the trainer can replay."""
