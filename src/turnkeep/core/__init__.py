"""What the host and its plugins share: messages, events, errors, settings and the contract."""
