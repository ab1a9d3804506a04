"""A mixture of experts: its router, and how tokens reach their experts."""
