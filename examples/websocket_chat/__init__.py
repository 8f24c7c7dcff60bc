"""A chat page on trio. Run `python -m examples.websocket_chat`, and open the address it prints."""
