"""Between a user's text and token ids: tokenizers, chat templates and stop strings."""
