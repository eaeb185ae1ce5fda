"""Applications that ride on the engine. Nothing in the core imports them."""
