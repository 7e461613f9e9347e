"""One normal form for a JSON schema, which the prompt, the parser and the grammar all use."""
