"""Whether volunteers' rollouts are what the model would have drawn."""
