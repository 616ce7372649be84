"""How many tokens and bytes things take."""
