"""From chats to masked tokens."""
