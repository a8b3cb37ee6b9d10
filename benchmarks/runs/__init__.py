"""Rebuilds training and decoding runs that others have timed, and sets our prices beside them."""
