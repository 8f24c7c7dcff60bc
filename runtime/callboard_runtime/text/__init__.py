"""Between text and token ids: tokenizers, chat templates, replies and grammars."""
