"""Reads a model from one GGUF file: its weights, config, tokenizer and chat template."""
