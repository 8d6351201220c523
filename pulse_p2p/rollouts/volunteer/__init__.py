"""A volunteer's side of rollouts: it takes the trainer's tasks, and steps an engine through them."""
