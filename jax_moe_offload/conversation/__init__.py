"""From messages and tools to a prompt, and from the model's text back to reasoning, content and calls."""
