"""The decoder that learns in minutes."""
