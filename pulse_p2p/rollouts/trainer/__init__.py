"""The trainer's side of rollouts: it deals them out, and checks what comes back."""
